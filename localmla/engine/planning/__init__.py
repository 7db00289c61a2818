"""From a model's sizes and a memory budget to a placement. Nothing here imports torch."""
