"""The kernels that work on 8-bit tensors."""
