"""The tap for LiteRT: it wraps `invoke`, and samples through the profiler that XNNPACK asks."""
