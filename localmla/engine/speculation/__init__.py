"""Speculative decoding: draft tokens, which a step verifies along with its own token."""
