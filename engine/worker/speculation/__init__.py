"""Speculative decoding: draft for all running requests at once, and choose the draft length."""
