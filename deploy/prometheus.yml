global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: bulkhead
    static_configs:
      - targets: ["demo:8080"]
