"""Checkpoints, tensors and kernels. Only the worker process imports this package."""
