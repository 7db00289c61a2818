"""Random weights and batches for kernels to work on."""

import torch

from localmla.checkpoint.formats import Format, Layout
from localmla.checkpoint.matrix import Matrix
from localmla.engine.batch import Batch, Span
from localmla.engine.weights import Mlps, Norm

INT4, INT8, BF16 = Format("int4", 32), Format("int8", 64), Format("bfloat16")


def matrix(rows, columns, format, device):
    if not format.quantized:
        weights = torch.randn(rows, columns, device=device) * columns**-0.5
        return Matrix.plain(weights.to(getattr(torch, format.element)))
    half = 2 ** (format.bits - 1)
    levels = torch.randint(-half, half, (rows, columns), device=device, dtype=torch.int16)
    scales = torch.randn(rows, columns // format.group, device=device) * 2 / half * columns**-0.5
    return Matrix.pack(levels, scales.bfloat16(), format)


def norm(width, device):
    return Norm(torch.rand(width, device=device) + 0.5, 1e-2)


def mlps(held, hidden, width, format, device):
    """`held` says for each whether it is here."""
    gate_up, down = Layout(2 * width, hidden, format), Layout(hidden, width, format)
    memory = torch.empty(sum(held), gate_up.nbytes + down.nbytes, dtype=torch.uint8, device=device)
    slots = tuple(sum(held[:i]) if here else None for i, here in enumerate(held))
    result = Mlps(gate_up, down, memory, slots, Mlps.table(memory, slots))
    for slot in range(sum(held)):
        for target in result.matrices(slot):
            target.copy_(matrix(*target.layout, device))
    return result


def batch(runs, page_table, rotations):
    """`runs` are `(lane, start, count)`."""
    spans, row = [], 0
    for lane, start, count in sorted(runs, key=lambda run: run[2]):
        spans.append(Span(row, count, lane, start))
        row += count
    rows = [(p, span.lane) for span in spans for p in range(span.start, span.end)]
    positions, lanes = torch.tensor(
        rows, dtype=torch.int32, device=page_table.device
    ).T.contiguous()
    return Batch(tuple(spans), positions, lanes, page_table, rotations)
