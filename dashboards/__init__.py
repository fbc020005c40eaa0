"""Grafana dashboards, Prometheus rules and deployment files.

`python -m layertap.dashboards` writes the dashboards' JSON again; it needs grafana-foundation-sdk.
"""
