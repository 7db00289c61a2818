"""What guesses add to the time of a step."""

import statistics
from collections import defaultdict, deque
from typing import NamedTuple

_REMEMBERED = 256  # steps; what is older may be from a shorter context or a busier computer
_LATEST, _FEWEST = 7, 3  # of one shape


class Shape(NamedTuple):
    replies: int
    drafter: str = ""
    guesses: int = 0

    @property
    def assumed_cost(self) -> float:
        """On the low side, so that a shape that has not been timed gets its turn."""
        return 1 + 0.3 * self.guesses / self.replies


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
        if (plain_s := self._time_s(Shape(replies), _FEWEST)) is None:
            return None
        shapes = [Shape(replies, drafter, guesses) for guesses in range(most + 1)]
        costs, known = [1.0], shapes[0]
        for shape in shapes[1:]:
            if (time_s := self._time_s(shape, 1)) is None:
                costs.append(costs[known.guesses] + shape.assumed_cost - known.assumed_cost)
            else:
                costs.append(max(1.0, time_s / plain_s))
                known = shape
        return costs

    def _time_s(self, shape: Shape, fewest: int) -> float | None:
        fresh = [s for step, s in self._times.get(shape, ()) if step > self._steps - _REMEMBERED]
        return statistics.median_low(fresh) if len(fresh) >= fewest else None
