"""The part of `onnxruntime.capi` that programs import from."""

from . import onnxruntime_pybind11_state

__all__ = ["onnxruntime_pybind11_state"]
