"""CpuAcc: native kernels on the CPU, with a whole segment run as one call that holds no GIL.

backend      says which layers it takes, and lowers a segment to a stage
lowerings/   from a layer to steps: layouts, packed weights, block sizes
kernels/     what a step runs, written in the language of jit/
program      the steps, and each tensor as a strided view
batches      takes a large batch through a slice at a time
stage        the same as tables, with the buffers packed into an arena
executor     the numba loop that walks those tables, helped by the pool
"""

from .backend import CpuAcc

__all__ = ["CpuAcc"]
