"""Measurements, each as a ratio to a peer in one run. `python -m benchmarks` is the main one."""
