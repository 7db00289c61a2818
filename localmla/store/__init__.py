"""The catalogue, downloads and installed models."""
