"""Random weights and batches for kernels to work on."""

import math

import torch

from localmla.engine.kernels.batch import Batch, Span
from localmla.engine.kernels.weights import Mlps, Norm
from localmla.formats.codecs import codec_of
from localmla.formats.format import WHOLE_ROW, Format, Layout
from localmla.formats.matrix import Matrix

INT4, INT8, BF16 = Format("int4", 32), Format("int8", 64), Format("bfloat16")
AWQ = Format("int4", 128, "float16", zeros=True)
GPTQ = Format("int4", 64, "float16", zeros=True, ordered=True)
Q4_0 = Format("int4", 32, "float16")
BY_CHANNEL = Format("int8", WHOLE_ROW, "bfloat16", zeros=True)


def matrix(rows, columns, format, device):
    if not format.quantized:
        weights = torch.randn(rows, columns, device=device) * columns**-0.5
        return Matrix.plain(weights.to(getattr(torch, format.element)))
    count, grid = 2**format.bits, format.grid(rows, columns)
    codes = torch.randint(count, (rows, columns), dtype=torch.uint8)
    size = {"fp8": 100, "nf4": 0.5}.get(format.element, count / 4)
    if format.element == "fp8":
        codes[codes % 128 == 127] = 0  # NaN
    scales = (torch.randn(grid) / size * columns**-0.5).to(getattr(torch, format.scale))
    zeros = (
        torch.randint(count // 4, count * 3 // 4, grid, dtype=torch.uint8) if format.zeros else None
    )
    order = torch.randperm(columns).int() if format.ordered else None
    return Matrix(codec_of(format).pack(codes), scales, format, zeros, order).to(device)


def norm(width, device):
    return Norm(torch.rand(width, device=device) + 0.5, 1e-2)


def mlps(held, hidden, width, format, device):
    """`held` says for each whether it is here."""
    gate_up = Layout(2 * width, hidden, format._replace(band=math.gcd(format.band, width)))
    down = Layout(hidden, width, format._replace(ordered=False))
    memory = torch.empty(sum(held), gate_up.nbytes + down.nbytes, dtype=torch.uint8, device=device)
    slots = tuple(sum(held[:i]) if here else None for i, here in enumerate(held))
    result = Mlps(gate_up, down, memory, slots, Mlps.table(memory, slots))
    for slot in range(sum(held)):
        for target in result.matrices(slot):
            target.copy_(matrix(*target.layout, device))
    return result


def batch(runs, block_table):
    """`runs` are `(slot, start, count)`."""
    spans, row = [], 0
    for slot, start, count in sorted(runs, key=lambda run: run[2]):
        spans.append(Span(row, count, slot, start))
        row += count
    rows = [(p, span.slot) for span in spans for p in range(span.start, span.end)]
    positions, slots = torch.tensor(
        rows, dtype=torch.int32, device=block_table.device
    ).T.contiguous()
    return Batch(tuple(spans), positions, slots, slots, slots, (block_table,))
