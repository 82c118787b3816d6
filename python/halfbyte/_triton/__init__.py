"""Triton kernels for CUDA. docs/gpus.md says which have run on a GPU."""
