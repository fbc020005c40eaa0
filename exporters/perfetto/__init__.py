"""Traces in Perfetto's native format."""

from .exporter import PerfettoExporter

__all__ = ["PerfettoExporter"]
