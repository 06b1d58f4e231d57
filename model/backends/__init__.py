"""A back end implements the operations of a pass. `base.py` has the interface."""
