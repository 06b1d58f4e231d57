"""Quantized weights are plain data, which any back end can repack and run."""
