"""This package follows a request in the parent, from its admission to its reply."""
