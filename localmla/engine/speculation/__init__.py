"""Guesses at a reply's next tokens, which a step checks along with its own."""
