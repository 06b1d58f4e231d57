"""Constraints hold a reply to a JSON Schema, a regex or the tools of a request.

A checker follows the reply byte by byte, and whatever it accepts stands. Nothing is compiled
ahead: a schema's parts are first read when the text reaches them. Where the checker rejects a
token, the worker goes back to the last point from which it can find a valid ending, and steers.
"""
