"""Turns a scheduled step into tensors, runs the model on them, and samples."""
