"""A proposer drafts the tokens that may follow a text, for a left-to-right model to check."""
