"""This package declares request fields and options, and checks and resolves their values."""
