"""Measures the engine's speed, for `localmla bench` and the scripts in benchmarks/."""
