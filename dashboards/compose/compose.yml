# A whole stack on one machine. Every published port is on loopback.
#   docker compose -f dashboards/compose/compose.yml up
#   layertap run model.onnx --seconds 600 --connect tcp://127.0.0.1:9465
# Grafana is then at http://127.0.0.1:3000.
name: layertap
services:
  collector:
    build: {context: ../.., dockerfile: dashboards/compose/Dockerfile}
    command:
      - collect
      - --listen=tcp://0.0.0.0:9465
      - --insecure
      - --http=0.0.0.0:9464
      - --otlp=http://otelcol:4318
    environment:
      OTEL_METRICS_EXPORTER: none
    ports: ["127.0.0.1:9464:9464", "127.0.0.1:9465:9465"]
    stop_grace_period: 20s
  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --enable-feature=exemplar-storage
    volumes: ["../prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]
  otelcol:
    image: otel/opentelemetry-collector:0.152.0
    command: [--config=/etc/otelcol.yml]
    volumes: ["./otelcol.yml:/etc/otelcol.yml:ro"]
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
  tempo:
    image: grafana/tempo:2.8.2
    command: [-config.file=/etc/tempo.yml]
    volumes: ["./tempo.yml:/etc/tempo.yml:ro", "tempo:/var/tempo"]
  grafana:
    image: grafana/grafana:12.3.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor # a viewer may not open Explore, where exemplars lead
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/json:/var/lib/layertap/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
volumes:
  prometheus:
  tempo:
