"""How often guesses have been right of late."""

from collections.abc import Sequence

_MEMORY = 0.98  # of what was seen, for each token since
_PRIOR_WEIGHT = 2


class Odds:
    """For each kind of guess. With no news they drift back to their priors, and get another try."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._hits, self._tries = [0.0] * len(priors), [0.0] * len(priors)

    def of(self, kind: int) -> float:
        hits = self._hits[kind] + _PRIOR_WEIGHT * self._priors[kind]
        return hits / (self._tries[kind] + _PRIOR_WEIGHT)

    def saw(self, kind: int, hit: bool) -> None:
        self._hits[kind] += hit
        self._tries[kind] += 1

    def fade(self) -> None:
        self._hits = [hits * _MEMORY for hits in self._hits]
        self._tries = [tries * _MEMORY for tries in self._tries]
