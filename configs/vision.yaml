# A text model for chat, and a small vision model that takes over whenever a request has images.
models:
  chat:
    model: hf:Qwen/Qwen3-4B-GGUF:Q4_K_M
    context: 16384
  see:
    model: hf:HuggingFaceTB/SmolVLM-256M-Instruct   # converted once, with its projector
    slots: 4        # each keeps one conversation's pictures encoded
    context: 4096
    plugins:
      images: {max_pixels: 262144}   # this model sees 512 by 512 pixels, so more is wasted

plugins:
  images:
    vision_model: see
    urls:
      allow: []     # such as [192.168.1.20], for a camera or a photo server on your own network
