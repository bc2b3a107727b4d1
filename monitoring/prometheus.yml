# Scrapes a monitor on each of two machines. Each was started with: llmtop monitor --listen 0.0.0.0:9464
global:
  scrape_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: llmtop
    static_configs:
      - targets: ["first-machine:9464", "second-machine:9464"]
