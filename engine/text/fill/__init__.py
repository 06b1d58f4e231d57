"""A fill is the text between a prefix and a suffix, as an editor asks for it at the cursor."""
