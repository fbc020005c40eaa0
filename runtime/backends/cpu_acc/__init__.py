"""CpuAcc: native kernels on the CPU, with a whole segment run as one call that holds no GIL.

backend        says which layers it takes, and lowers a segment to a stage
stage          a program as tables for the executor, with its buffers packed into an arena
batch_slicing  takes a large batch through a run of layers one slice at a time
lowerings/     turn a layer into steps: layouts, packed weights, block sizes
program        the steps, and each tensor as a strided view
kernels/       what a step runs, written in the language of jit/
suppression    non-maximum suppression, compiled for CpuRef to call
executor       the native loop that walks a stage's tables, whose layout is in plan_table
thread_pool    the threads that help the executor, in the native loop of workers
"""

from .backend import CpuAcc

__all__ = ["CpuAcc"]
