"""A canvas is a reply's tokens by position, as both processes and the constraints see them."""

OPEN = -1  # a position that is still masked; no token can be mistaken for it
