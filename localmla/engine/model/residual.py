"""The residual stream, which carries a token from one sublayer to the next."""

from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec

from torch import Tensor

from localmla.engine.kernels.interface import Kernels

P = ParamSpec("P")


class Residual:
    """A plain sum, kept in place in `x`, float32 `[tokens, hidden]`."""

    def __init__(self, x: Tensor, tokens: Tensor | None = None) -> None:
        """The `tokens` are for routers that look their picks up."""
        self.x, self.tokens = x, tokens

    def read(self) -> Tensor:
        """The input of the next sublayer."""
        return self.x

    def add(
        self, kernel: Callable[Concatenate[Tensor, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Joins a sublayer's output to the stream. The kernels fuse that addition.

        So `kernel` is given a tensor that holds the sublayer's input, and adds the output to it.
        """
        kernel(self.x, *args, **kwargs)


class BlockSums(Residual):
    """The embedding, and a sum for each block of layers. `x` is the mix that an MLP reads."""

    def __init__(self, embedding: Tensor) -> None:
        super().__init__(embedding)
        self.sums = [embedding]
        self.previous: list[Tensor] = []  # the loop's sums, as the pass before this one left them

    def open(self, block: int) -> None:
        """Coming back to a block starts another pass, from the sums before that block."""
        if len(self.sums) > block:
            self.sums, self.previous = self.sums[:block], self.sums[block:]


class Streams(Residual):
    """Several streams, side by side. `x` is the mix of them that the current sublayer reads."""

    weights: Tensor  # with which that sublayer's result joins the streams

    def __init__(self, streams: Tensor, x: Tensor, tokens: Tensor | None = None) -> None:
        super().__init__(x, tokens)
        self.streams = streams

    def join(self, kernels: Kernels, outputs: Sequence[Tensor]) -> None:
        kernels.join_streams(self.streams, outputs, self.weights)
