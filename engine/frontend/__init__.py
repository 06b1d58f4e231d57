"""The parent process's half of the engine: it admits requests and supervises the worker."""
