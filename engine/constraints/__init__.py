"""Guaranteed structure: from a schema to a regex, to automata over bytes and then tokens."""
