"""GpuAcc: whole networks on an OpenCL device. Importing this does not import pyopencl.

operators/    rules that turn layers into kernel launches over strided views
fusion        joins elementwise launches to one another, and to the product before them
norm_folding  finds the norms that the dense layer after them can take over
stage         a segment as a list of commands, with the help of schedule and arenas
runner        binds the commands' arguments; native then enqueues them all in one call
context       owns the OpenCL context and each handle's queues
kernels/      the OpenCL sources; gemm*.cl is the implicit GEMM, whose tile sizes are in tiles
hopper        reaches wgmma by retargeting the PTX that NVIDIA's compiler gives
tuning/       chooses each product's tile: by trial, from a decision tree, or by a rule
"""

from .backend import GpuAcc

__all__ = ["GpuAcc"]
