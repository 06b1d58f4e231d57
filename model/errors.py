class LoadError(Exception):
    """The model cannot be loaded. The message gives the cause and the fix."""


class NotEnoughMemory(LoadError):
    """The model may load once memory is freed. `needed_bytes` is 0 if it is not known."""

    def __init__(self, message: str, needed_bytes: float = 0) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes
