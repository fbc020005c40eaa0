"""Reads the profile files of other runtimes as batches, so that they open like captures.

`reader` tells the formats apart. `onnx_runtime`, `pytorch` and `armnn` each turn one into runs,
and `runs` makes batches of those.
"""

from .reader import is_profile, read_recording

__all__ = ["is_profile", "read_recording"]
