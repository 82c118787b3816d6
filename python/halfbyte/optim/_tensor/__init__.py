"""The optimizers in plain PyTorch, for other devices than the CPU and for sharded parameters."""
