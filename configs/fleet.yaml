# A front for machines that each run a Warmslot, or a bare llama-server. Run as many fronts as you like.
listen: 0.0.0.0:8080
api_keys: ["${TEAM_KEY}"]
cache: {disk: 0}

models:
  chat:
    urls: ["http://gpu-1:8080", "http://gpu-2:8080", "http://gpu-3:8080"]
    api_key: ${NODE_KEY}
  # In Kubernetes, name a Service instead:
  # coder:
  #   kubernetes: {service: warmslot-node, port: http}
  #   api_key: ${NODE_KEY}
