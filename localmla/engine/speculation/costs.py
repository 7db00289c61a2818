"""What draft tokens add to the time of a step."""

import statistics
from collections import defaultdict, deque
from typing import NamedTuple

ASSUMED_COST = 0.3  # of a draft token, in plain steps. It is low, so that drafts get timed
_REMEMBERED = 256  # steps; older ones may be from a shorter context or a busier computer
_LATEST = 7  # steps of one shape


class StepShape(NamedTuple):
    sequences: int
    drafter: str = ""
    drafts: int = 0


class StepCosts:
    def __init__(self) -> None:
        self._steps = 0
        self._times: dict[StepShape, deque[tuple[int, float]]] = defaultdict(
            lambda: deque(maxlen=_LATEST)
        )

    def note(self, shape: StepShape, elapsed_s: float) -> None:
        self._steps += 1
        self._times[shape].append((self._steps, elapsed_s))

    def relative(self, sequences: int, drafter: str, most: int) -> list[float] | None:
        """A step's time with 0 to `most` drafts, over a plain step's. None until that is timed."""
        if (plain_s := self._time_s(StepShape(sequences))) is None:
            return None
        costs, each = [1.0], ASSUMED_COST / sequences
        for drafts in range(1, most + 1):
            if (time_s := self._time_s(StepShape(sequences, drafter, drafts))) is None:
                costs.append(costs[-1] + each)
            else:
                costs.append(max(1.0, time_s / plain_s))
                each = min(ASSUMED_COST / sequences, (costs[-1] - 1) / drafts)
        return costs

    def _time_s(self, shape: StepShape) -> float | None:
        """None with fewer than two recent steps, since one alone may have been held up."""
        fresh = [s for step, s in self._times.get(shape, ()) if step > self._steps - _REMEMBERED]
        return statistics.median_low(fresh) if len(fresh) > 1 else None
