"""A lane is one request's decoding state. It asks for spans and advances on their predictions."""
