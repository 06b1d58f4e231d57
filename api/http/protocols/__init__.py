"""Adapters between other servers' APIs and the engine's messages, tools and replies.

Importing pydantic takes a tenth of a second, so callers import these modules lazily.
"""
