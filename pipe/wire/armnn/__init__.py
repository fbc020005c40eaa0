"""Arm NN's standard packets, written and read. Any profiler understands them."""
