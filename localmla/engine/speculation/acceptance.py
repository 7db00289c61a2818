"""How often draft tokens have been accepted of late."""

from collections.abc import Sequence

_DECAY = 0.98  # of what was seen, for each token since
_PRIOR_WEIGHT = 2


class AcceptanceRates:
    """One for each kind of draft. With no news a rate drifts to its prior, and gets a retry."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._hits, self._tries = [0.0] * len(priors), [0.0] * len(priors)

    def of(self, kind: int) -> float:
        hits = self._hits[kind] + _PRIOR_WEIGHT * self._priors[kind]
        return hits / (self._tries[kind] + _PRIOR_WEIGHT)

    def note(self, kind: int, accepted: bool) -> None:
        self._hits[kind] += accepted
        self._tries[kind] += 1

    def decay(self) -> None:
        self._hits = [hits * _DECAY for hits in self._hits]
        self._tries = [tries * _DECAY for tries in self._tries]
