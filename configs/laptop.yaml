# One person, one small model, and little memory to spare.
models:
  chat:
    model: hf:Qwen/Qwen3-4B-GGUF:Q4_K_M
    # With `context` alone, four slots share one pool of this size: no more memory than one conversation needs.
    context: 16384

cache:
  memory: 1GB   # evicted conversations wait here
  disk: 10GB    # and here, where they also survive a restart

plugins:
  # Many chat apps put the time in the system prompt.
  volatile_text: {clocks: true}
