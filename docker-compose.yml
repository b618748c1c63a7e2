# docker compose up --detach
# docker compose exec gateway mcp-gateway token --user me
# docker compose exec gateway mcp-gateway console
#
# Profiles: tls, keycloak, grafana. docs/compose.md has the variables that a .env file may set.

x-hardened: &hardened
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  logging: {driver: json-file, options: {max-size: 20m, max-file: "5"}}

x-secrets-made: &secrets-made
  setup: {condition: service_completed_successfully}

x-replica: &replica
  <<: *hardened
  build:
    context: .
    target: ${GATEWAY_TARGET:-with-runners}
    args: {PACKAGES: "${GATEWAY_PACKAGES:-runtime}"}
  environment:
    PUBLIC_ORIGIN: ${PUBLIC_ORIGIN:-}
    OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}
  volumes:
    - ./deploy/compose/gateway:/etc/mcp-gateway:ro
    - gateway-data:/var/lib/mcp-gateway
    - gateway-secrets:/run/secrets/gateway:ro
    - redis-secrets:/run/secrets/redis:ro
  # Children's homes. Package installers run programs from there.
  tmpfs: ["/tmp:exec,mode=1777,size=1g"]
  networks: [default, state, monitoring]
  depends_on:
    <<: *secrets-made
    redis: {condition: service_healthy}
  # Longer than `lame_duck` and `drain` together.
  stop_grace_period: 45s

services:
  setup:
    <<: *hardened
    image: alpine:3.24
    command: [sh, /setup.sh]
    restart: "no"
    network_mode: none
    environment:
      PUBLIC_ORIGIN: ${PUBLIC_ORIGIN:-}
      PUBLISH_ON: ${PUBLISH_ON:-127.0.0.1}
    volumes:
      - ./deploy/compose/setup.sh:/setup.sh:ro
      - gateway-secrets:/run/secrets/gateway
      - redis-secrets:/run/secrets/redis
      - keycloak-secrets:/run/secrets/keycloak
      - grafana-secrets:/run/secrets/grafana

  gateway:
    <<: *replica
    ports: ["127.0.0.1:8080:8080"]

  redis:
    <<: *hardened
    image: redis:8.10-alpine
    user: redis
    command: [redis-server, /etc/redis.conf]
    volumes:
      - ./deploy/compose/redis.conf:/etc/redis.conf:ro
      - redis-data:/data
      - redis-secrets:/run/secrets/redis:ro
    networks: [state]
    depends_on: *secrets-made
    healthcheck:
      test: [CMD-SHELL, "REDISCLI_AUTH=$$(cat /run/secrets/redis/password) redis-cli -p 6379 ping | grep -q PONG"]
      interval: 2s
      retries: 15

  prometheus:
    <<: *hardened
    image: prom/prometheus:v3.15.1
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus-data:/prometheus
    networks: [monitoring]

  gateway-2:
    <<: *replica
    profiles: [tls]

  caddy:
    <<: *hardened
    profiles: [tls]
    image: caddy:2.11.4-alpine
    user: "10002:10002"
    # The image's program carries this capability, and the kernel will not run it without.
    cap_add: [NET_BIND_SERVICE]
    command: [caddy, run, --config, /etc/caddy/Caddyfile, --adapter, caddyfile]
    environment:
      PUBLIC_ORIGIN: ${PUBLIC_ORIGIN:-https://localhost}
    ports:
      - ${PUBLISH_ON:-127.0.0.1}:80:8000
      - ${PUBLISH_ON:-127.0.0.1}:443:8443
    volumes:
      - ./deploy/caddy:/etc/caddy:ro
      - caddy-data:/data
      - caddy-config:/config
    depends_on: *secrets-made

  keycloak:
    <<: *hardened
    profiles: [keycloak]
    build: deploy/keycloak
    environment:
      KC_HOSTNAME: http://localhost:8081
      GATEWAY_URL: ${PUBLIC_ORIGIN:-http://localhost:8080}/mcp
    ports: ["127.0.0.1:8081:8080"]
    volumes:
      - ./deploy/keycloak/mcp-realm.json:/opt/keycloak/data/import/mcp-realm.json:ro
      - keycloak-data:/opt/keycloak/data
      - keycloak-secrets:/run/secrets/keycloak:ro
    tmpfs: ["/tmp:exec,mode=1777"]
    networks:
      default: {aliases: [keycloak.localhost]}
    depends_on: *secrets-made

  grafana:
    <<: *hardened
    profiles: [grafana]
    image: grafana/grafana:13.2.4
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana/password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/gateway.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      # On a read-only root, an update would remove the bundled Prometheus plugin and fail to replace it.
      GF_PLUGINS_PREINSTALL_AUTO_UPDATE: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana:/etc/grafana/provisioning:ro
      - grafana-data:/var/lib/grafana
      - grafana-secrets:/run/secrets/grafana:ro
    tmpfs: ["/tmp:mode=1777"]
    networks: [default, monitoring]
    depends_on: *secrets-made

networks:
  state: {internal: true}
  monitoring: {internal: true}

volumes:
  caddy-config:
  caddy-data:
  gateway-data:
  gateway-secrets:
  grafana-data:
  grafana-secrets:
  keycloak-data:
  keycloak-secrets:
  prometheus-data:
  redis-data:
  redis-secrets:
