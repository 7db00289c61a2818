"""Rounding weights to few bits, and writing the result."""
