"""Codes of 2 to 8 bits, end to end in int32 words with the low bits first."""

from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from localmla.checkpoint.quantization import Scheme
from localmla.formats.codecs import codec_of
from localmla.formats.format import Float, Format
from localmla.sizes import ceil_div


def word_count(codes: int, bits: int) -> int:
    return ceil_div(codes * bits, 32)


def row_major(tensor: Tensor) -> Tensor:
    """`contiguous` leaves an axis of length 1 any stride, which a view as bytes then refuses."""
    return tensor.contiguous().view(-1).view(tensor.shape)


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row, as uint8."""
    octets = row_major(words).view(torch.uint8)
    if 8 % bits == 0:
        codes = [octets >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
        return torch.stack(codes, -1).flatten(1)[:, :count]
    stream = np.unpackbits(octets.numpy(), 1, count * bits, "little")
    return torch.from_numpy(
        np.packbits(stream.reshape(len(words), count, bits), 2, "little")[..., 0]
    )


def pack(codes: Tensor, format: Format) -> Tensor:
    """uint8 codes to the format's words, with zeros to fill each row's last word."""
    spare = -codes.shape[1] % (32 // format.bits)
    return codec_of(format).pack(functional.pad(codes, (0, spare)) if spare else row_major(codes))


def permuted(words: Tensor, columns: Tensor, format: Format) -> Tensor:
    """The words of a matrix whose column `i` is this one's `columns[i]`."""
    return pack(codec_of(format).unpack(words).index_select(1, columns), format)


def integer_format(scheme: Scheme, scale: str) -> Format:
    element = "int4" if scheme.bits <= 4 else "int8"
    return Format(element, scheme.group, cast(Float, scale), scheme.band, not scheme.symmetric)


def recentred(codes: Tensor, bits: int, format: Format) -> Tensor:
    """Shifts codes or zero points of `bits` bits so that they keep their levels in `format`."""
    return codes + ((1 << format.bits - 1) - (1 << bits - 1))


def repacked(words: Tensor, bits: int, columns: int, format: Format) -> Tensor:
    if bits == format.bits:
        return row_major(words)
    return pack(recentred(unpack(words, bits, columns), bits, format), format)
