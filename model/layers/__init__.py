"""Layers are the parts of a network. Each holds its weights, and computes on a back end."""
