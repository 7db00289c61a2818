"""What guesses add to the time of a step."""

import statistics
from collections import defaultdict, deque
from typing import NamedTuple

ASSUMED_COST = 0.3  # of a guess, in plain steps. It is on the low side, so that guesses get timed
_REMEMBERED = 256  # steps; what is older may be from a shorter context or a busier computer
_LATEST = 7  # of one shape


class Shape(NamedTuple):
    replies: int
    drafter: str = ""
    guesses: int = 0


class Costs:
    def __init__(self) -> None:
        self._steps = 0
        self._times: dict[Shape, deque[tuple[int, float]]] = defaultdict(
            lambda: deque(maxlen=_LATEST)
        )

    def saw(self, shape: Shape, elapsed_s: float) -> None:
        self._steps += 1
        self._times[shape].append((self._steps, elapsed_s))

    def relative(self, replies: int, drafter: str, most: int) -> list[float] | None:
        """A step's time with 0 to `most` guesses, over a plain one's. None until that is timed."""
        if (plain_s := self._time_s(Shape(replies))) is None:
            return None
        costs, each = [1.0], ASSUMED_COST / replies
        for guesses in range(1, most + 1):
            if (time_s := self._time_s(Shape(replies, drafter, guesses))) is None:
                costs.append(costs[-1] + each)
            else:
                costs.append(max(1.0, time_s / plain_s))
                each = min(ASSUMED_COST / replies, (costs[-1] - 1) / guesses)
        return costs

    def _time_s(self, shape: Shape) -> float | None:
        """One step alone may have been held up."""
        fresh = [s for step, s in self._times.get(shape, ()) if step > self._steps - _REMEMBERED]
        return statistics.median_low(fresh) if len(fresh) > 1 else None
