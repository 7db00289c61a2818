"""`launch`: a coding agent, on a model of this computer."""
