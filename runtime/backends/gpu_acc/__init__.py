"""GpuAcc: whole networks on an OpenCL device. Importing this does not import pyopencl."""

from .backend import GpuAcc

__all__ = ["GpuAcc"]
