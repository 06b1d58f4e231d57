"""This package has the checkpoints, networks and kernels. Only the worker process imports it."""
