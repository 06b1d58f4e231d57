"""The frontend runs in the parent process, where it admits requests and supervises the worker."""
