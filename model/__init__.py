"""Checkpoints, networks and kernels. Only the worker process imports this package."""
