"""Finds out what this computer has, and what is slow or wrong with it."""
