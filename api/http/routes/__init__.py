"""Each route parses its request, calls the engine, and formats the reply."""
