"""Declare, validate and resolve request fields and engine options."""
