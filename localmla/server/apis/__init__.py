"""Each public API, as a translation to `Ask` and from its events."""
