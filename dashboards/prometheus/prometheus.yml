global:
  scrape_interval: 15s
  evaluation_interval: 1m
rule_files: [rules.yml]
scrape_configs:
  - job_name: layertap
    static_configs:
      - targets: ["collector:9464"]
