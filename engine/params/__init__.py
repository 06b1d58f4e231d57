"""The tables of request fields and of options, and how their values are checked and resolved."""
