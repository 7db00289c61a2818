"""GGUF's blocks. Q4_0 and Q8_0 are int4 and int8 in groups of 32; the others are expanded."""

import gguf
import numpy as np
import torch
from torch import Tensor

from localmla.checkpoint.inventory import Entry
from localmla.checkpoint.packings.found import Found, Packed, settle, spans_of
from localmla.checkpoint.packings.recast import row_runs
from localmla.checkpoint.packings.table import FLOATS, damaged
from localmla.checkpoint.shards import Stored
from localmla.errors import ModelError
from localmla.formats.codecs import codec_of
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix

KEPT = {"Q4_0": Format("int4", 32, "float16"), "Q8_0": Format("int8", 32, "float16")}


def find(entry: Entry, stored: Stored) -> Found:
    if stored.dtype in KEPT and entry.role != "vector":
        return settle(entry, Packed(KEPT[stored.dtype], lambda: _kept(stored), spans_of(stored)))
    dtype = float_type(entry, stored)
    return Found(Format(dtype), lambda: Matrix.plain(floats(entry, stored)), spans_of(stored))


def float_type(entry: Entry, stored: Stored) -> str:
    """What a tensor is read as, if not as it is."""
    if stored.dtype in FLOATS:
        return stored.dtype
    kind = gguf.GGMLQuantizationType[stored.dtype]
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        raise ModelError(
            f"{entry.name} is {stored.dtype}, which the gguf package cannot expand. "
            "Use a file of another type, such as Q8_0."
        ) from None
    return "float32" if entry.role in ("router", "vector") else "bfloat16"


def floats(entry: Entry, stored: Stored) -> Tensor:
    if stored.dtype in FLOATS:
        octets: Tensor = stored.read(slice(None))
        return octets.view(getattr(torch, stored.dtype)).view(stored.shape)
    weights = torch.empty(stored.shape, dtype=getattr(torch, float_type(entry, stored)))
    by_row, kind = weights.view(-1, stored.shape[-1]), gguf.GGMLQuantizationType[stored.dtype]
    for rows in row_runs(*by_row.shape):
        with np.errstate(invalid="ignore", over="ignore"):
            piece = gguf.dequantize(stored.read(rows).numpy(), kind)
        if not np.isfinite(piece).all():
            raise damaged(entry.name, "has a NaN or infinite scale")
        by_row[rows] = torch.from_numpy(piece)
    return weights


def _kept(stored: Stored) -> Matrix:
    """A block is its scale and its codes. Q4_0's low nibbles are the first sixteen of them."""
    format, (count, columns) = KEPT[stored.dtype], stored.shape
    words = torch.empty(count, columns * format.bits // 32, dtype=torch.int32)
    scales = torch.empty(format.grid(count, columns), dtype=torch.float16)
    for rows in row_runs(count, columns):
        blocks = stored.read(rows).unflatten(1, (columns // 32, -1))
        scales[rows] = blocks[..., :2].view(torch.float16)[..., 0]
        octets = blocks[..., 2:]
        codes = torch.cat((octets & 15, octets >> 4), -1) if format.bits == 4 else octets ^ 128
        words[rows] = codec_of(format).pack(codes.flatten(1))
    return Matrix(words, scales, format)
