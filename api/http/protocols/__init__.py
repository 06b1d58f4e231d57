"""Each foreign protocol is an adapter to and from the one conversation in `conversation.py`.

Importing pydantic takes a tenth of a second, so callers import these modules on first use.
"""
