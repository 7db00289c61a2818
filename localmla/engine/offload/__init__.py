"""Experts that do not fit in VRAM."""
