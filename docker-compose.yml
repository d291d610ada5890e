# docker compose up                          the shop and its status page, on http://127.0.0.1:8080
# docker compose run --rm demo demo          the proof
# docker compose --profile monitoring up     adds Prometheus on 9090 and Grafana on 3000
services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: shop
    ports:
      - "127.0.0.1:54320:5432"
    healthcheck:
      # Over TCP, since the image's first, temporary server listens only on its socket.
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "shop"]
      interval: 1s
      retries: 60

  demo:
    build: .
    command: ["serve", "--listen", "0.0.0.0:8080"]
    environment:
      BULKHEAD_DEMO_DATABASE_URL: postgres://shop:shop@postgres:5432/shop
    ports:
      - "127.0.0.1:8080:8080"
    stop_grace_period: 40s
    depends_on:
      postgres:
        condition: service_healthy

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/alerts.yml:/etc/prometheus/alerts.yml:ro
    ports:
      - "127.0.0.1:9090:9090"

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/bulkhead.json
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./deploy/grafana/provider.yml:/etc/grafana/provisioning/dashboards/bulkhead.yml:ro
      - ./deploy/grafana/dashboard.json:/etc/grafana/dashboards/bulkhead.json:ro
    ports:
      - "127.0.0.1:3000:3000"
