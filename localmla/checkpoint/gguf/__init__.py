"""GGUF files as checkpoints. Only `checkpoint.py` and `tensors.py` need torch."""
