"""Tokenization, chat templates, detokenization and reply parsing, without torch."""
