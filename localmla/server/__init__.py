"""The HTTP port. It imports no torch: the model runs in a worker process."""
