"""A network composes layers into one forward pass over a batch."""
