"""Embedders and rerankers, which sentence-transformers runs."""
