"""The native back end: CPU kernels in C, compiled for the host on first use."""
