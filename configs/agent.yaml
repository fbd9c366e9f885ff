# One person's coding agent: long prompts, tool loops, and title requests on the side.
preset: agent

models:
  coder:
    model: hf:Qwen/Qwen3-14B-GGUF:Q4_K_M
    slots: 2
    shared_context: 40960
    args: --flash-attn on --cache-type-k q8_0 --cache-type-v q8_0
