# One GPU, shared by a chat model and a coder
healthCheckTimeout: 300
logLevel: debug
globalTTL: 600
apiKeys: ["${env.HOME_KEY}"]

macros:
  models: ./models
  server: >
    llama-server
    --port ${PORT} --host 127.0.0.1
  small: 512
  common: |
    ${server}
    # don't raise this
    -t 1 -c ${small}

models:
  "chat":
    name: Everyday chat
    cmd: |
      ${common} \
        -m ${models}/chat.gguf \
        # --top-k 7
        --alias ${MODEL_ID} -fa on --context-shift
        --chat-template-kwargs '{"enable_thinking": false}'
    proxy: http://127.0.0.1:${PORT}
    aliases: [gpt-4o-mini]
    env:
      - "CUDA_VISIBLE_DEVICES=0"
      - LLAMA_ARG_N_PARALLEL=2
    filters:
      stripParams: "temperature, top_p"
      setParamsByID:
        "${MODEL_ID}:calm": {top_k: 1}
  coder:
    macros: {small: 256}
    ttl: 0
    cmd: ${common} --model "${models}/my coder.gguf"
  whisper:
    cmd: whisper-server --port ${PORT} -m base.bin

hooks:
  on_startup:
    preload: [coder]
