global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: mcp-gateway
    static_configs:
      # The second runs only with the tls profile. No alert minds a replica that has never been up.
      - targets: ["gateway:9464", "gateway-2:9464"]
