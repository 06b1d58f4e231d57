"""Proposers draft tokens for speculative decoding, which a causal model then verifies."""
