"""`unmask batch` reads a file of prompts, and writes one line of JSON for each row."""
