"""Proposers inside the worker, where they draft for all running requests at once."""
