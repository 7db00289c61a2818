"""Which of ggml's types holds a format's values, and some rows of a matrix as that type's bytes."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from localmla.checkpoint.packings import trellis
from localmla.checkpoint.packings.recast import recast
from localmla.formats.codecs import codec_of, ggml
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix
from localmla.quant.rounding import quantize

WITH_FACTOR = "nvfp4"  # a tensor named `.scale` has the factor of each such matrix
FLOATS = ("bfloat16", "float16", "float32")
REQUANTIZED = "q8_0"

_BLOCK = 32
# By element, and whether it has zero points. Less its zero point, a code of 4 bits needs 5.
# Each type holds all levels of those before it.
_INTEGERS = {("int4", False): "q4_0", ("int4", True): "q5_0", ("int8", False): "q8_0"}


class Encoded(NamedTuple):
    octets: Tensor  # uint8 `[rows, bytes]`
    factor: float = 1.0
    scale_change: float = 0.0  # the most that fp16 has moved a scale
    largest_scale: float = 0.0


def fitting_type(formats: Collection[Format]) -> str | None:
    """The smallest that keeps the levels of them all."""
    types = set(map(_own_type, formats))
    if len(types) == 1:
        return types.pop()
    if types <= set(_INTEGERS.values()):
        return next(each for each in reversed(_INTEGERS.values()) if each in types)
    return "float32" if types <= set(FLOATS) else None


def has_integer_levels(format: Format) -> bool:
    """Whether Q8_0 holds them."""
    return not format.block and _own_type(format) in _INTEGERS.values()


def _own_type(format: Format) -> str | None:
    if format != Format(format.element, format.group, format.scale, format.band, format.zeros):
        return None  # its columns are not in the inputs' order
    if format.has_trellis:
        return _own_type(trellis.plain_format(format))
    if format.block or not format.quantized:
        return format.element
    return _INTEGERS.get((format.element, format.zeros))


def encode(matrix: Matrix, element: str) -> Encoded:
    """`element` is a type that fits, or floats, or else `REQUANTIZED`."""
    if element in FLOATS:
        weights = matrix.expand() if matrix.format.quantized else matrix.codes
        return Encoded(weights.to(getattr(torch, element)).contiguous().view(torch.uint8))
    if matrix.format.element == element:
        return _as_it_is(matrix)
    if matrix.format.has_trellis:
        matrix = trellis.as_plain(matrix)
    elif not has_integer_levels(matrix.format):
        matrix = quantize(matrix.expand(), Format("int8", _BLOCK))
    return _from_integers(matrix, element)


def _as_it_is(matrix: Matrix) -> Encoded:
    element, scales = matrix.format.element, matrix.scales
    assert scales is not None
    octets = torch.from_numpy(ggml.join(element, matrix.codes, scales)).flatten(1)
    return Encoded(octets, float(ggml.row_factors(scales)[0]) if element == WITH_FACTOR else 1.0)


def _from_integers(matrix: Matrix, element: str) -> Encoded:
    format = matrix.format._replace(group=_BLOCK, scale="float32", band=1)
    matrix = recast(matrix, format)
    assert matrix.scales is not None
    codes = codec_of(format).unpack(matrix.codes).unflatten(1, (-1, _BLOCK))
    zero = 2 ** (format.bits - 1) if matrix.zeros is None else matrix.zeros[..., None]
    halves = matrix.scales.half()
    # A negative level wraps around in uint8, to its two's complement.
    parts = halves[..., None].view(torch.uint8), *_packed(codes - zero, element)
    change, largest = (float(each.abs().max()) for each in (halves - matrix.scales, matrix.scales))
    return Encoded(torch.cat(parts, -1).flatten(1), 1.0, change, largest)


def _packed(levels: Tensor, element: str) -> list[Tensor]:
    """What follows a block's scale. Its first sixteen codes are the low nibbles."""
    if element == "q8_0":
        return [levels]
    if element == "q4_0":
        first, second = (levels + 8).chunk(2, -1)
        return [first | second << 4]
    codes, places = levels + 16, torch.arange(8, dtype=torch.uint8)
    fifth_bits = ((codes >> 4).unflatten(-1, (-1, 8)) << places).sum(-1, dtype=torch.uint8)
    first, second = (codes & 15).chunk(2, -1)
    return [fifth_bits, first | second << 4]
