"""Back ends implement the operations of a forward pass. `base.py` defines the interface."""
