"""Speculation drafts for all running requests at once, and decides how far ahead."""
