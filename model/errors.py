class LoadError(Exception):
    """The model cannot be loaded. The text names the cause and the way out."""
