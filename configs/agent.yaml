# One person's coding agent: long prompts, tool loops, and title requests on the side.
models:
  coder:
    model: hf:Qwen/Qwen3-14B-GGUF:Q4_K_M
    slots: 2
    shared_context: 40960
    args: --flash-attn on --cache-type-k q8_0 --cache-type-v q8_0

plugins:
  # Agents put the date and their folder in their system prompt, and move reminders from turn to turn.
  volatile_text: {learn: true, clocks: true, tags: [system-reminder]}
  # A tool loop has no pauses in which to prefill a history without its reasoning.
  canonicalize: {keep_reasoning: true}
  # Agents compact their history when they are refused.
  overflow: {policy: error}
  # Small models write some calls as plain JSON.
  tool_calls: {rescue: true}
  loop_guard: {max_seconds: 900}
