"""Compiles what a model would launch on a card that is not here, and prints what each kernel needs.

usage: python -m tests.kernels.compile_for CAPABILITY SHAPE,... [SCHEME] [fp8-cache] [spill] [mtp]
    [biases] [attention] [two-steps] [LANES] [+ SHAPE,... [SCHEME] ...]

With `attention`, the matrix products, the experts and the sampler are left out. With `two-steps`,
there is only a lone token, alone and beside a prompt, and not every size of step.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import triton

from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.ngram_shards import TableShard
from localmla.checkpoint.settings import Settings
from localmla.checkpoint.shards import Span as FileSpan
from localmla.engine.kernels.batch import Span
from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.kernels.gpu.backend import GpuKernels
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.model import matrices
from localmla.engine.model.loading import Loader
from localmla.engine.offload.host import HostExperts
from localmla.engine.options import Options
from localmla.engine.planning.footprint import Footprint
from localmla.engine.planning.plan import Plan
from localmla.engine.runner.assembly import Weights, gpu_parts
from localmla.engine.runner.warm_up import launch_every_kernel
from localmla.formats.matrix import Matrix
from localmla.platform.allocation import Arena
from localmla.reporting import Reporter
from tests.support.cuda import FakeCuda
from tests.support.ptx.card import absent_card
from tests.support.published import cut
from tests.support.shapes import GGUF_MIXES, SCHEMES, as_in_gguf, formats

CPU = torch.device("cpu")
LEFT_OUT = "gemm", "gemv", "mailbox", "moe", "paging", "router", "rowwise", "sampler"
LEFT_OUT += "fused_moe.gates", "fused_moe.downs"


class AttentionOnly(Device):
    def launch(self, kernel, *arguments, **options):
        if not kernel.fn.__module__.endswith(LEFT_OUT):
            super().launch(kernel, *arguments, **options)


class Blank:
    """Formats with no numbers. Memory that is never touched costs nothing."""

    def __init__(self, architecture, scheme):
        self.architecture, self.format = architecture, formats(architecture, scheme)
        self.mtp_layers = [len(architecture.layers)]

    def vector(self, entry):
        return torch.zeros(entry.shape)

    def matrix(self, entry):
        """Only a shared expert's gate is asked for."""
        return Matrix.plain(self.vector(entry))

    def table_shards(self):
        """No row of it is read."""
        return [TableShard(Path(__file__).parent, FileSpan(Path(__file__).name, 0, 1), "fp8")]


class BlankLoader(Loader):
    def _mlps(self, every, held, arena):
        return super()._mlps(every, held[:1], arena)


@mock.patch.object(matrices, "_fill", lambda *_: None)
def launch_blank_model(card, shape, extras):
    layers = 3 if "spill" in extras else 2  # a forecast needs two layers with experts
    config = cut(shape, layers) | ({"attention_bias": True} if "biases" in extras else {})
    architecture = parse_architecture(Settings(config, shape))
    scheme = next((s for s in [*SCHEMES, *GGUF_MIXES, "none", "mixed"] if s in extras), "int4")
    if scheme in GGUF_MIXES:
        architecture = as_in_gguf(architecture)
    source = Blank(architecture, scheme)
    footprint = Footprint.of(architecture, source.format)
    nbytes = footprint.dense_bytes + footprint.expert_bytes(1)
    resident = 1 if "spill" in extras else 1024
    decoder = BlankLoader(source, Arena(nbytes, CPU), Arena(nbytes, CPU), resident).load(
        4096, 1, lambda: None
    )
    lanes = next((int(extra) for extra in extras if extra.isdigit()), 1)
    cache_type = "fp8" if "fp8-cache" in extras else "bfloat16"
    plan = Plan(
        4096,
        lanes,
        4096,
        cache_type,
        resident,
        mode="cached" if "spill" in extras else "resident",
        ring_slots=2,
        speculate="auto",
        uses_mtp="mtp" in extras,
    )
    loader = BlankLoader(source, Arena(nbytes, CPU), Arena(nbytes, CPU), 1)
    weights = Weights(decoder, loader.mtp_layer(decoder) if plan.uses_mtp else None)
    host = HostExperts(decoder, CpuKernels(1)) if "spill" in extras else None
    kernels, options = GpuKernels(card, CPU), Options(keeps_history=False)
    eager, offload = gpu_parts(weights, plan, kernels, FakeCuda(), host, options, Reporter())
    if "two-steps" in extras:
        token, prompt = Span(0, 1, plan.padding_slot, 0), Span(1, 63, plan.padding_slot, 0)
        for spans in [(token,), (token, prompt)]:
            rows = eager.inputs.upload([], spans[-1].rows.stop)
            eager.model.logits(eager.run_layers(rows, spans, None).hidden)
    else:
        launch_every_kernel(eager, card, plan, offload, runs=False)


def compile_all(capability, shapes, *extras):
    card = absent_card(int(capability), AttentionOnly if "attention" in extras else Device)
    with card.compile_only(os.cpu_count()) as kernels:
        for shape in shapes.split(","):
            launch_blank_model(card, shape, extras)
    return card, kernels


if __name__ == "__main__":
    capability, kernels = sys.argv[1], []
    for model in " ".join(sys.argv[2:]).split("+"):
        card, own = compile_all(capability, *model.split())
        kernels += own
    needs = [{"name": kernel.name, "shared_bytes": kernel.metadata.shared} for kernel in kernels]
    print(json.dumps({"triton": triton.__version__, "limit": card.shared_bytes, "kernels": needs}))
