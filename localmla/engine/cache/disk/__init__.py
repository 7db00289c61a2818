"""The prefix cache on disk. `store` and what it imports need no torch."""
