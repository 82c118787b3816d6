"""Triton kernels for CUDA. They have run in Triton's interpreter, but on no GPU."""
