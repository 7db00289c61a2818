"""The decoder, its layers, and how their weights are loaded."""
