"""Arm NN's profiling protocol, for both ends: bytes in, values out. No sockets, no threads."""
