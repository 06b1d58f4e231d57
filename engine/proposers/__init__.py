"""Proposers as blocking calls that know no request: what gRPC carries, and what it serves."""
