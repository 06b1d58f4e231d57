"""A request's life in the parent process, from admission to reply."""
