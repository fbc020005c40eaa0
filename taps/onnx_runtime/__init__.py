"""The tap for onnxruntime: it wraps a session's `run`, and samples by per-run profiling."""
