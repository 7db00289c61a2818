"""The residual stream, which carries a token from one sublayer to the next."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec

from torch import Tensor

P = ParamSpec("P")


class Residual:
    """A plain sum, kept in place in `x`, float32 `[tokens, hidden]`."""

    def __init__(self, x: Tensor) -> None:
        self.x = x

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
