"""`unmask batch`: a file of prompts in, a line for each row out."""
