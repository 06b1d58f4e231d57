"""The runtime plans a model's memory, loads it, and runs its passes."""
