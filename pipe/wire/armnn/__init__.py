"""Writes and reads Arm NN's standard packets, which any profiler understands.

`metadata` opens a stream, `commands` are what a profiler sends, `counters` has the directory and
the captures, and `timeline/` has networks and inferences.
"""
