"""Detects why a network became slower. Each file is named for the `Cause` that it reports.

    backend_fallback.py   Cause.BACKEND_FALLBACK   layers moved to another backend
    cpu_contention.py     Cause.CPU_CONTENTION     preemption, or a slowdown of all layers alike
    input_shape.py        Cause.INPUT_SHAPE        larger inputs, or more of the large ones
    layer_slower.py       Cause.LAYER_SLOWER       one layer slowed down, or stalls now and then
    lock_wait.py          Cause.LOCK_WAIT          callers queue for their turn at the network
    model_changed.py      Cause.MODEL_CHANGED      other weights, or layers added, removed, resized

A `compare*` function takes a baseline and a later set of samples; `explain` and `diff` share them.
A `scan*` function searches one history for a change point and dates its findings, for `explain`.
"""
