"""Metrics for Prometheus to scrape."""

from .exporter import PrometheusExporter

__all__ = ["PrometheusExporter"]
