# Prometheus scrapes layertap's metrics itself, so only traces pass through here.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}
exporters:
  otlphttp: {endpoint: "http://tempo:4318"}
service:
  pipelines:
    traces: {receivers: [otlp], exporters: [otlphttp]}
