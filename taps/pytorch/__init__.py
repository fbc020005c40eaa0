"""The tap for PyTorch: it stands in for `Module.__call__`, and stores nothing in a module."""
