"""Layers whose matrices lie in RAM, while all else of them is on the GPU."""

import dataclasses
import math

import pytest
import torch

from localmla.engine import startup
from localmla.engine.engine import Engine
from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.offload.products import CpuProducts
from localmla.engine.options import Options
from localmla.engine.planning.footprint import Footprint
from localmla.engine.planning.plan import Plan
from localmla.formats.matrix import Matrix
from localmla.quant.random_weights import RandomWeights
from localmla.reporting import Reporter
from tests.support.cuda import FakeCuda, some_cuda
from tests.support.engines import TEXT
from tests.support.shapes import formats
from tests.support.sources import inventory_of
from tests.support.tiny import tiny

CPU = torch.device("cpu")
FAMILIES = [
    "v3",
    "qwen3-8b",
    "qwen3.6-35b-a3b",
    "gemma-4-26b-a4b",
    "nemotron-3-super",
    "inkling-2-mini",
    "v4-flash",
]


def model(shape, scheme="int4"):
    architecture = inventory_of(tiny(shape, hidden_size=256, vocab_size=1000)).architecture
    source = RandomWeights(architecture, formats(architecture, scheme))
    return source, Footprint.of(architecture, source.format)


def in_ram(plan, sizes):
    """All layers but the first, and a head that takes several copies."""
    return dataclasses.replace(
        plan,
        ram_layers=len(sizes.movable) - 1,
        head_in_ram=sizes.movable_head_bytes > 0,
        staging_bytes=max(2**17, *(layer.largest_bytes for layer in sizes.movable)),
    )


def logits(source, sizes, plan, share=0.0):
    options = Options(threads=2, pcie_share=share, keeps_history=False)
    engine = Engine(startup.load_runner(source, sizes, plan, options, Reporter()))
    try:
        return engine.logits(TEXT[:44], 40), engine.logits(TEXT[50:55])
    finally:
        engine.close()


def worst_error(found, expected):
    found, expected = torch.cat(found), torch.cat(expected)
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())


class StrictKernels(CpuKernels):
    """They stand in for a GPU's, and so may multiply by nothing that lies in its RAM."""

    forbidden = range(0)

    def project(self, x, matrix, norm):
        for part in getattr(matrix, "matrices", [matrix]):
            assert part.codes.data_ptr() not in self.forbidden
        return super().project(x, matrix, norm)

    def add_projection(self, residual, x, matrix, scale):
        assert matrix.codes.data_ptr() not in self.forbidden
        super().add_projection(residual, x, matrix, scale)

    def add_feed_forward(self, residual, block, routing):
        assert not block.dense or int(block.dense.addresses) not in self.forbidden
        if block.dense or block.experts:
            super().add_feed_forward(residual, block, routing)

    def feed_forward(self, x, block, routing):
        assert not block.dense or int(block.dense.addresses) not in self.forbidden
        if not (block.dense or block.experts):
            return x.new_zeros(2, *x.shape)
        return super().feed_forward(x, block, routing)


@pytest.mark.parametrize(
    ("shape", "scheme", "share", "quota"),
    [
        *((shape, "int4", 0.5, math.inf) for shape in FAMILIES),
        ("v3", "gptq", 1.0, math.inf),
        ("v3", "q4_k_m", 0.25, math.inf),
        ("qwen3-coder-next", "fp8", 0.5, math.inf),
        ("qwen3-8b", "mixed", 0.5, 2**18),
    ],
)
def test_matrices_in_ram_change_no_logit(shape, scheme, share, quota, monkeypatch):
    source, sizes = model(shape, scheme)
    plan = Plan(64, 1, 64, "bfloat16", sizes.experts)
    expected, kernels = logits(source, sizes, plan), StrictKernels(1)

    def loader(*arguments, usual=startup._loader):
        memory = (made := usual(*arguments)).moved.arena.memory
        kernels.forbidden = range(memory.data_ptr(), memory.data_ptr() + len(memory))
        return made

    monkeypatch.setattr(startup, "_GPU", CPU)
    monkeypatch.setattr(startup, "_loader", loader)
    monkeypatch.setattr(startup, "gpu_kernels", lambda _: kernels)
    monkeypatch.setattr(startup, "open_cuda", lambda: FakeCuda(quota))
    plan = in_ram(dataclasses.replace(plan, mode="torch"), sizes)
    assert worst_error(logits(source, sizes, plan, share), expected) < 0.01
    assert len(kernels.forbidden) > sum(sizes.layer_bytes[1:]) // 3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "scheme", "mode", "pin_limit"),
    [
        ("v3", "int4", "cached", None),
        ("qwen3-8b", "int4", "resident", None),
        ("qwen3-8b", "int4", "resident", "1KiB"),
        ("qwen3-8b", "int4", "torch", None),
        ("gemma-4-26b-a4b", "q4_k_m", "resident", None),
    ],
)
def test_matrices_in_ram_on_a_gpu(shape, scheme, mode, pin_limit, monkeypatch):
    source, sizes = model(shape, scheme)
    plan = Plan(64, 1, 64, "bfloat16", sizes.experts, mode="resident")
    expected = logits(source, sizes, plan)
    plan = dataclasses.replace(in_ram(plan, sizes), mode=mode)
    if mode == "cached":
        plan = dataclasses.replace(
            plan, resident_experts=0, ram_experts=sizes.experts, ring_slots=4
        )
    if mode == "torch":
        sizes = dataclasses.replace(sizes, suits_triton=False)
    elif pin_limit:
        monkeypatch.setenv("LOCALMLA_PIN_LIMIT", pin_limit)
    else:
        plan = dataclasses.replace(plan, embedding_in_ram=sizes.lookup_bytes > 0)
    assert worst_error(logits(source, sizes, plan, 0.5), expected) < 0.02


def test_an_interrupted_product_leaves_no_answer_for_the_next():
    cuda = some_cuda()
    products, matrix = (
        CpuProducts(CpuKernels(1), cuda, 8, 4096),
        Matrix.plain(torch.randn(4096, 2048)),
    )
    first, second = torch.randn(2, 3, 2048)

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        products.multiply(first.to(cuda.device), matrix, interrupt)
    [found] = products.multiply(second.to(cuda.device), matrix, list)
    torch.testing.assert_close(found.cpu(), second @ matrix.codes.T, atol=1e-3, rtol=1e-4)
