"""The building blocks of a network. Each holds its weights and calls a back end's kernels."""
