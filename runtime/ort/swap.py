"""Makes `import onnxruntime` give `layertap.runtime.ort`, for `layertap record --runtime`."""

import sys
from collections.abc import Callable
from types import ModuleType

from ...pipe import ProfilingOptions
from .session import InferenceSession


def stand_in(profiling: Callable[[], ProfilingOptions] = ProfilingOptions) -> ModuleType:
    """Put our module and its parts in `sys.modules` under onnxruntime's names, and return it.

    `profiling` is called for the options of each session that is given none.
    """
    InferenceSession._default_profiling = profiling
    for part in ("", ".capi", ".capi.onnxruntime_pybind11_state"):
        sys.modules[f"onnxruntime{part}"] = sys.modules[f"{__package__}{part}"]
    return sys.modules["onnxruntime"]
