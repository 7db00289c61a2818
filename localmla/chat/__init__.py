"""Messages in, events out."""
