"""The native back end is C for the CPU, compiled for the host on first use."""
