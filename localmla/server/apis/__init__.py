"""Each public API, as a translation to `GenerationRequest` and from its events."""
