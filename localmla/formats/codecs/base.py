"""What a codec supplies.

A code is the bits that are stored for one weight, and its level the number that they stand for.
A row's codes are packed into int32 words.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from localmla.errors import InputError
from localmla.formats.format import Format


class Codec(ABC):
    random_rms: float  # of the levels in `random_words`
    weighs_columns = False  # whether `encode` gains from knowing the columns' importance

    def pack(self, codes: Tensor) -> Tensor:
        """uint8 `[rows, columns]` to words. Unless a codec says otherwise, a code is a byte."""
        return codes.contiguous().view(torch.int32)

    def unpack(self, words: Tensor) -> Tensor:
        return words.view(torch.uint8)

    @abstractmethod
    def levels(self, codes: Tensor) -> Tensor:
        """The reference decoding: each unpacked code's level, in float32."""

    def encode(
        self, weights: Tensor, format: Format, importance: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The words and scales for float32 weights, which are whole bands of rows."""
        raise InputError(f"localmla reads {format.element} but cannot make it. Use another scheme.")

    def step(self, format: Format) -> int:
        """The columns that each of `step_scales` serves."""
        return format.group

    def step_scales(self, scales: Tensor) -> Tensor:
        """The numbers that the stored scales stand for."""
        return scales

    def has_nan(self, words: Tensor) -> bool:
        return False

    def random_words(self, noise: Tensor) -> Tensor:
        """Valid codes from uniformly random words."""
        return noise

    def random_scales(self, scales: Tensor) -> Tensor:
        """Stored scales that give `random_words` about `scales` times `random_rms`."""
        return scales


class Fitted(Codec):
    """One that GPTQ can round to, a `step` of columns at a time.

    Weights are float32 `[matrices, rows, columns]`, and `importance` is `[matrices, 1, columns]`.
    """

    @abstractmethod
    def first_scales(self, weights: Tensor, importance: Tensor, format: Format) -> Tensor:
        """What is settled of each step's scale before any is rounded."""

    @abstractmethod
    def round_step(
        self, weights: Tensor, scales: Tensor, importance: Tensor, format: Format
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The rounded weights, their uint8 codes and their scales."""

    @abstractmethod
    def assemble(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """One matrix's words and stored scales, from those of its steps."""


def pack_nibbles(low: Tensor, high: Tensor) -> Tensor:
    return (low | high << 4).contiguous().view(torch.int32)


def unpack_nibbles(words: Tensor) -> tuple[Tensor, Tensor]:
    """The low and the high half of each byte."""
    octets = words.view(torch.uint8)
    return octets & 15, octets >> 4
