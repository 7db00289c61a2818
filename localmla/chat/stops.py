"""The limits on stop strings."""

from collections.abc import Sequence

from localmla.errors import InputError

MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024


def checked_stops(stop: str | Sequence[str] | None) -> list[str]:
    stops = list(stop) if isinstance(stop, list | tuple) else [] if stop is None else [stop]
    texts = [text for text in stops if isinstance(text, str)]
    if (
        len(texts) < len(stops)
        or len(texts) > MAX_STOPS
        or not all(0 < len(text) <= MAX_STOP_CHARACTERS for text in texts)
    ):
        raise InputError(
            f"Give up to {MAX_STOPS} stop strings, of 1 to {MAX_STOP_CHARACTERS} characters each."
        )
    return texts
