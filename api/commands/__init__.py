"""The commands of `unmask`. Each has a `main` that takes its tables of options."""
