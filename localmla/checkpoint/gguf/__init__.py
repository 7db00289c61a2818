"""GGUF files as checkpoints. Only `weights.py` needs torch."""
