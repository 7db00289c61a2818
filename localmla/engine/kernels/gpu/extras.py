"""What some families add to attention's softmax and to its result."""

from typing import NamedTuple

from torch import Tensor


class Extras(NamedTuple):
    sinks: Tensor | None = None  # [heads], or each token's own: [tokens, heads]
    gates: Tensor | None = None  # [tokens, heads, width], which multiply the result
    biases: Tensor | None = None  # [tokens, heads, ring]: see `prepare_relative.py`

    def of_rows(self, rows: slice) -> "Extras":
        return Extras(*(t if t is None or t.ndim == 1 else t[rows] for t in self))

    @property
    def sink_stride(self) -> int:
        return 0 if self.sinks is None or self.sinks.ndim == 1 else self.sinks.stride(0)

    @property
    def ring(self) -> int:
        return 0 if self.biases is None else self.biases.shape[2]


NO_EXTRAS = Extras()
