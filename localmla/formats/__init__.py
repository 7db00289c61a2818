"""Weight formats: how the numbers of a matrix are stored, with one codec for each format."""
