"""This package turns text into tokens and back, without torch."""
