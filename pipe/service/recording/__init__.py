"""From an inference to the pump: the `recorder` writes the `ring`, and the `pump` drains it.

A full ring drops the newest inference, in `Ring.admit`. The `catalogue` tracks what is loaded.
"""
