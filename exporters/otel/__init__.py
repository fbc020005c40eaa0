"""Spans and metrics for OpenTelemetry: straight to an OTLP receiver, or through an SDK."""
