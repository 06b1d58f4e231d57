class LoadError(Exception):
    """The model cannot be loaded. The message gives the cause and the fix."""
