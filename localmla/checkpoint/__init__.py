"""Model folders: what a config says, which tensors it implies, and how to read them."""
