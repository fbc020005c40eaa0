"""The types and helpers with which CpuRef's kernels are written."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...graph import Layer
from ..layerwise import Workload

Array = NDArray[Any]

Kernels = dict[str, Callable[[Layer], Workload | None]]
"""A kernel maker for each operator. One returns None to leave a case to `onnx.reference`."""


def always(workload: Workload) -> Callable[[Layer], Workload]:
    """A kernel maker that ignores the layer, for an operator without attributes."""
    return lambda layer: workload


def widened(x: Array) -> Array:
    """Cast narrow floats to float32, since half precision is too coarse to sum in."""
    return x.astype(np.float32) if x.dtype.itemsize < 4 and x.dtype.kind not in "biu" else x
