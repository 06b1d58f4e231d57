"""The operations of a transformer layer: plain ones that run anywhere, and faster ones."""
