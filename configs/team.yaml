# A team's GPU box: one model always loaded, and others that take turns beside it.
listen: 0.0.0.0:8080
api_keys:
  - {key: "${ADMIN_KEY}", admin: true}
  - ${TEAM_KEY}

max_loaded_models: 2
cache: {memory: 16GB, disk: 200GB}

models:
  chat:
    model: hf:Qwen/Qwen3-14B-GGUF:Q4_K_M
    aliases: [gpt-4o]
    pinned: true
    replicas: 2             # one for each GPU
    slots: 8
    shared_context: 65536   # one pool for a replica's slots
    context: 32768          # the most that one conversation may take of it
  small:
    model: hf:Qwen/Qwen3-4B-GGUF:Q4_K_M
    context: 16384
    unload_after: 10m
  embed:
    model: hf:Qwen/Qwen3-Embedding-0.6B-GGUF:Q8_0
    context: 4096
    args: --embeddings --batch-size 4096 --ubatch-size 4096
    unload_after: 10m
