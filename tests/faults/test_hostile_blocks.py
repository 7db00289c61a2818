"""No bytes in ggml's blocks take a kernel outside its matrix. scripts/sanitize.py runs this too."""

import ctypes
import mmap
import os
from unittest import mock

import numpy as np
import pytest
import torch

import localmla
from localmla.engine.kernels.cpu.backend import CpuKernels, instruction_sets
from localmla.formats.blocks import BLOCKS
from localmla.formats.matrix import Matrix
from tests.faults.support import seeded
from tests.support.gguf_files import random_model

_NO_ACCESS = 0


def before_a_wall(tensor):
    """A copy whose last byte is the last of a page. Reading on ends the process."""
    room = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), dtype=torch.uint8)
    wall = ctypes.c_void_p(memory.data_ptr() + room)
    assert not ctypes.CDLL(None).mprotect(wall, ctypes.c_size_t(mmap.PAGESIZE), _NO_ACCESS)
    return memory[room - tensor.nbytes : room].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def hostile_bytes(count, random):
    """Random bytes, among runs of those that give the highest places and the oddest scales."""
    numbers = np.random.default_rng(random.getrandbits(32))
    extremes = numbers.choice([0, 0x7F, 0x80, 0xFF], count).repeat(64)[:count]
    is_extreme = (numbers.random(count) < 0.3).repeat(64)[:count]
    return np.where(is_extreme, extremes, numbers.integers(0, 256, count)).astype(np.uint8)


@pytest.fixture(params=instruction_sets(), scope="module")
def kernels(request):
    return CpuKernels(1, request.param)


@seeded(1)
@pytest.mark.parametrize("element", BLOCKS)
def test_any_bytes_at_the_end_of_an_allocation(kernels, element, random):
    block = BLOCKS[element]
    for rows, blocks in (1, 1), (2, 3), (35, 1), (33, random.randint(2, 17)):
        octets = torch.from_numpy(hostile_bytes(rows * blocks * block.nbytes, random))
        loose = Matrix.of_blocks(element, octets.view(rows, -1))
        matrix = Matrix(before_a_wall(loose.codes), before_a_wall(loose.scales), loose.format)
        with np.errstate(all="ignore"):
            expected = matrix.expand()
        actual = kernels.embed(matrix, torch.arange(rows, dtype=torch.int32), 1.0)
        finite = expected.isfinite()
        assert torch.equal(actual.isfinite(), finite)
        assert torch.equal(actual[finite], expected[finite])
        for tokens in 1, 3, 7:
            x, outs = torch.randn(tokens, blocks * block.weights), torch.zeros(2, tokens, rows)
            for out, weights in zip(outs, (matrix, loose), strict=True):
                kernels.add_projection(out, x, weights, 1.0)
            assert torch.equal(*outs.nan_to_num())  # or something past the matrix took part


@seeded(1)
@pytest.mark.parametrize("element", BLOCKS)
def test_a_file_with_any_codes_runs(element, random, tmp_path):
    """Its scales are left alone, or the file would be refused before a kernel saw it."""
    contents, block = random_model(lambda _: element, random.random() < 0.5), BLOCKS[element]
    spoiled = {}
    for name, raw in contents.tensors.items():
        if len(raw.shape) > 1 and "gate_inp" not in name:
            blocks = np.frombuffer(raw.octets, np.uint8).reshape(-1, block.nbytes).copy()
            codes = blocks[:, block.codes.start : block.codes.stop]
            codes[:] = hostile_bytes(codes.size, random).reshape(codes.shape)
            spoiled[name] = raw._replace(octets=blocks.tobytes())
    path = contents.changed(tensors=spoiled).write(tmp_path / "model.gguf")
    with (
        mock.patch.dict(os.environ, LOCALMLA_INSTRUCTION_SET=random.choice(instruction_sets())),
        localmla.load(path, device="cpu", context=192, threads=random.randint(1, 2)) as model,
    ):
        for count in 3, 100:
            assert torch.as_tensor(model.logits([260] * count)).isfinite().all()
