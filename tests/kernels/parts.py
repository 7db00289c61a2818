"""Random weights and batches for kernels to work on."""

import dataclasses
import itertools

import numpy as np
import torch

from localmla.checkpoint.inventory import Entry, MlpEntries
from localmla.checkpoint.layouts import mlp_layouts
from localmla.engine.kernels.batch import Batch, Span
from localmla.engine.kernels.weights import Mlps, Norm
from localmla.formats.codecs import codec_of
from localmla.formats.codecs.ggml import random_blocks, row_factors
from localmla.formats.format import WHOLE_ROW, Format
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
    if format.block:
        return _block_matrix(rows, columns, format).to(device)
    count, grid = 2**format.bits, format.grid(rows, columns)
    if format.has_trellis:
        words = torch.randint(-(2**31), 2**31, (rows, columns // 32 * format.bits)).int()
        scales = (torch.randn(grid) * 12 / count * columns**-0.5).half()  # any low byte is valid
        return Matrix(words, scales, format).to(device)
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


def _block_matrix(rows, columns, format):
    random = np.random.default_rng(torch.randint(2**31, ()).item())
    gain = 64 if format.block.factor_bytes else 1
    blocks = random_blocks(
        format.element, rows * columns // format.group, gain / columns**0.5, random
    )
    result = Matrix.of_blocks(format.element, blocks.view(rows, -1))
    if format.block.factor_bytes:
        row_factors(result.scales).uniform_(0.5 / gain, 1.5 / gain)
    return result


def norm(width, device):
    return Norm(torch.rand(width, device=device) + 0.5, 1e-2)


def mlps(held, hidden, width, formats, device, gated=True):
    """`held` says for each MLP whether it is here.

    `formats` is one for all, or a list of `(gate, up, down)` that the MLPs take by turns.
    """
    formats = [(formats,) * 3] if isinstance(formats, Format) else formats
    shapes = (width, hidden), (width, hidden), (hidden, width)
    every, format_of = [], {}
    for number in range(len(held)):
        entries = [Entry(f"{number}.{i}", shapes[i], "mlp") for i in range(3)]
        every.append(MlpEntries(*entries[not gated :]))
        format_of.update(zip(entries, formats[number % len(formats)], strict=True))
    layouts = mlp_layouts(every, format_of.get)
    memory = torch.empty(sum(held), layouts.slot_bytes, dtype=torch.uint8, device=device)
    slots = tuple(sum(held[:i]) if here else None for i, here in enumerate(held))
    result = Mlps.over(memory, layouts, slots, device)
    for number in itertools.compress(range(len(held)), held):
        gate_up, down = result.matrices(number)
        for target in (*getattr(gate_up, "matrices", [gate_up]), down):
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


def state_batch(spans, device):
    """A span is `(sequence, tokens, the slot that it reads, the slot that it writes)`."""
    assert [span[1] for span in spans] == sorted(span[1] for span in spans)
    table = torch.zeros(1, 1, dtype=torch.int32, device=device)
    rows = [slots for _, count, *slots in spans for _ in range(count)]
    reads, writes = table.new_tensor(rows).T.contiguous()
    plain = batch([(sequence, 50, count) for sequence, count, *_ in spans], table)
    return dataclasses.replace(plain, state_reads=reads, state_writes=writes)
