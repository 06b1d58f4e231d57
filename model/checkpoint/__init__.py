"""Locate a checkpoint in any supported format, validate it, and read its tensors."""
