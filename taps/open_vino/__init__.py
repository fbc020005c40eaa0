"""The tap for OpenVINO: it wraps infer requests, and samples through Intel's ITT interface."""
