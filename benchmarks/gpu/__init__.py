"""The benchmarks of the CUDA path. `python -m benchmarks.gpu` runs those that need a card."""
