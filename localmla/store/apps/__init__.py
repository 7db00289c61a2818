"""The models that other apps hold. localmla runs them in place, and only reads their folders."""
