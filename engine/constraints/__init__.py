"""Constrained decoding: make a reply match a JSON Schema, a regex or the request's tools.

A checker validates the reply byte by byte, and text that it accepts is left unchanged. Nothing is
compiled ahead of time: each part of a schema is first read when the text reaches it. When the
checker rejects a token, the worker rolls back to the last point from which it can find a valid
ending (a text that completes the reply), and steers from there.
"""
