"""The chances of a reply's tokens."""

import marshal
from collections.abc import Iterable

from localmla.chat.updates import Score


class ScoreLog:
    """Each is kept as bytes. As objects, a day's worth would stall every garbage collection."""

    def __init__(self) -> None:
        self._packed: list[bytes] = []

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, index: int) -> Score:
        sampled, *top = marshal.loads(self._packed[index])
        return Score(*sampled)._replace(top=[Score(*each) for each in top])

    def extend(self, scores: Iterable[Score]) -> None:
        self._packed += (marshal.dumps([s[:-1] for s in (each, *each.top)]) for each in scores)
