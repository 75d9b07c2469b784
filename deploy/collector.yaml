# For the `telemetry` profile: traces go to Jaeger, and metrics are served for Prometheus.
receivers:
  otlp:
    protocols:
      grpc: { endpoint: "0.0.0.0:4317" }

exporters:
  otlp/jaeger:
    endpoint: jaeger:4317
    tls: { insecure: true }
  prometheus:
    endpoint: 0.0.0.0:8889

service:
  pipelines:
    traces: { receivers: [otlp], exporters: [otlp/jaeger] }
    metrics: { receivers: [otlp], exporters: [prometheus] }
