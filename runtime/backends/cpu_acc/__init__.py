"""CpuAcc: native kernels on the CPU, with a whole segment run as one call that holds no GIL.

backend        says which layers it takes, and lowers a segment to a stage
stage          a program as tables for the executor, with its buffers packed into an arena
batch_slicing  takes a large batch through a run of layers one slice at a time
lowerings/     turn a layer into steps: layouts, packed weights, block sizes
program        the steps, and each tensor as a strided view
kernels/       what a step runs, written in the language of jit/
suppression    non-maximum suppression, compiled for CpuRef to call
executor       the numba loop that walks a stage's tables, helped by thread_pool
"""

from .backend import CpuAcc

__all__ = ["CpuAcc"]
