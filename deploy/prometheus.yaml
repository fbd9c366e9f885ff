# Scraping Warmslot through TLS, for the dashboard in grafana.json. The file holds a key with `monitor: true`.
scrape_configs:
  - job_name: warmslot
    scheme: https
    authorization:
      credentials_file: /etc/prometheus/warmslot.key
    static_configs:
      - targets: [llm.example.com]
