"""The routes: parse, call the engine, format."""
