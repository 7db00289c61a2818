"""The layer for multi-token prediction, against an independent version of it."""

import dataclasses
import random

import pytest
import torch

from localmla.checkpoint.config import MAX_EXPERTS
from localmla.checkpoint.reader import Checkpoint
from localmla.engine import startup
from localmla.engine.kernels.batch import Span
from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.model.loading import Loader
from localmla.engine.options import Options
from localmla.engine.planning.budget import Budget
from localmla.engine.planning.footprint import Footprint
from localmla.engine.planning.plan import Plan
from localmla.engine.planning.planner import PlanRequest, make_plan
from localmla.engine.request import Request, Sampling
from localmla.engine.runner.assembly import Weights, gpu_parts
from localmla.engine.runner.cuda_graphs import CudaGraphExecutor
from localmla.engine.runner.prompt_graphs import PromptGraphs
from localmla.engine.runner.runner import Runner
from localmla.engine.speculation.mtp import MtpHead
from localmla.platform.allocation import Arena
from localmla.quant.recipe import recipe_format
from localmla.reporting import Reporter
from localmla.sizes import GIB
from tests.engine.test_speculation import PENALIZED, engine_for, speculating
from tests.support.cli import localmla_here
from tests.support.cuda import FakeCuda
from tests.support.engines import TEXT, answers, tokens_of
from tests.support.mtp import Predicting, sentences
from tests.support.published import SHAPES
from tests.support.sources import inventory_of
from tests.support.tiny import write_json, write_tokenizer

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "shape",
    [
        "v3",
        "glm-4.7-flash",
        "glm-4.5-air",
        "qwen3.6-35b-a3b",
        "nemotron-3-super",
        "glm-5.2",
        "glm-5.3-flash",
        "qwen3.8-flash-next",
        "v4-flash",
    ],
)
@pytest.mark.parametrize("on_gpu", [False, True])
def test_drafts_are_those_of_the_torch_version(shape, on_gpu, tmp_path, monkeypatch):
    """After a prompt in chunks, and after rejected drafts. A GPU has the layer's experts in RAM."""
    monkeypatch.setattr(startup, "_GPU", CPU)
    monkeypatch.setattr(startup, "gpu_kernels", lambda _: CpuKernels(1))
    reference = Predicting(shape)
    source = Checkpoint(reference.write(tmp_path))
    sizes = Footprint.of(source.architecture, source.format, with_mtp=True)
    plan = Plan(128, 1, 25, "float32", sizes.experts, speculate="mtp", uses_mtp=True)
    plan = dataclasses.replace(plan, mode="torch" if on_gpu else "cpu", offloads_mtp=on_gpu)
    engine = speculating(startup.load_runner(source, sizes, plan, Options(threads=1), Reporter()))
    sequence, predictor, drafts = engine.submit(Request(TEXT[:60], 12)), engine.runner.mtp, {}
    logits = predictor.logits

    def noted(*arguments):
        drafts.setdefault(tuple(sequence.tokens), []).append(found := logits(*arguments))
        return found

    predictor.logits = noted
    list(engine.events(sequence))
    assert len(drafts) > 5 and max(map(len, drafts.values())) > 1
    for tokens, found in drafts.items():
        assert torch.allclose(
            torch.cat(found), reference.draft_logits(tokens, len(found)), atol=1e-4
        )


def test_hidden_states_stay_with_the_layers_when_the_head_is_in_ram(tmp_path):
    """torch's meta device stands in for the head's."""
    source = Checkpoint(Predicting("v3").write(tmp_path))
    loader = Loader(source, Arena(2**24, CPU), Arena(0, CPU), MAX_EXPERTS)
    decoder = loader.load(64, 1, lambda: None)
    decoder = dataclasses.replace(decoder, head=decoder.head.to(torch.device("meta")))
    plan = Plan(64, 1, 64, "float32", 0)
    head = MtpHead(loader.mtp_layer(decoder), decoder, CpuKernels(1), [], None, plan)
    assert head._hidden.device == CPU


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    torch.manual_seed(0)
    model = Predicting("glm-4.7-flash", num_hidden_layers=2)
    model.learn(until=lambda steps: steps == 50)
    write_tokenizer(folder := model.write(tmp_path_factory.mktemp("trained") / "model"))
    return folder


def requests():
    prompts = (sentences(random.Random(seed), 20 + seed) for seed in range(3))
    return [Request(prompt, 70, Sampling(0.7, seed=1), logprobs=0) for prompt in prompts]


def test_a_trained_layer_drafts_right_also_when_quantized(trained, tmp_path):
    assert localmla_here("quantize", trained, "--out", tmp_path / "int4").status == 0
    for source in map(Checkpoint, (trained, tmp_path / "int4")):
        for request in requests():
            [plain], [own] = (answers(engine_for(source, mode), request) for mode in ("off", "mtp"))
            assert tokens_of(own) == tokens_of(plain)
            assert own[-1].accepted_tokens > max(25, 0.6 * own[-1].drafted_tokens)


class RowKernels(ReferenceKernels):
    """As Triton's do in decode, they go by the batch's tensors and not by its spans."""

    def latent_attention(self, queries, latents, heads, cache, batch):
        rows = enumerate(zip(batch.slots.tolist(), batch.positions.tolist(), strict=True))
        spans = tuple(Span(row, 1, slot, max(position, 0)) for row, (slot, position) in rows)
        positions = batch.positions.clamp(min=0)
        table = batch.block_tables[0].clone()
        table[-1] = len(cache.rows) - 1  # padding writes to a page that no sequence reaches
        own = dataclasses.replace(batch, spans=spans, positions=positions, block_tables=(table,))
        return super().latent_attention(queries, latents, heads, cache, own)


def test_graphs_check_and_draft_as_the_cpu_does(trained, monkeypatch):
    source = Checkpoint(trained)
    cpu = engine_for(source, "mtp", 1024)
    weights, cuda = Weights(cpu.runner.model.decoder, cpu.runner.mtp._weights), FakeCuda()
    eager, _ = gpu_parts(weights, cpu.plan, RowKernels(), cuda, None, Options(), Reporter())
    plan = dataclasses.replace(cpu.plan, graph_tokens=64)
    prompts = PromptGraphs(eager, Device("", 86, 28, 0), cuda, plan)
    runner = Runner(plan, eager, CudaGraphExecutor(eager, cuda, plan, None, prompts))
    monkeypatch.setattr(eager, "forward", None)  # every step must find a graph
    asked = [*requests(), Request(requests()[0].prompt[:9], 20, PENALIZED)]
    for own, plain in zip(answers(speculating(runner), *asked), answers(cpu, *asked), strict=True):
        assert tokens_of(own) == tokens_of(plain)
        assert own[-1].accepted_tokens > 0.6 * own[-1].drafted_tokens


def plan_for(shape, vram_gib, ram_gib, speculate):
    architecture = inventory_of(SHAPES[shape]).architecture
    sizes = Footprint.of(architecture, lambda e: recipe_format(architecture, e), with_mtp=True)
    budget = Budget(vram_gib and vram_gib * GIB, ram_gib * GIB)
    return make_plan(sizes, budget, PlanRequest(8192, speculate=speculate)), sizes.mtp


def test_the_plan_counts_the_layer_and_its_cache():
    cache_bytes = (8192 + 64) * 576 * 2
    for vram_gib, memory in [(None, "ram_bytes"), (80, "vram_bytes")]:
        (without, _), (plan, own) = (
            plan_for("glm-4.7-flash", vram_gib, 64, m) for m in ("lookup", "auto")
        )
        assert plan.uses_mtp and not plan.offloads_mtp
        assert getattr(plan, memory) - getattr(without, memory) == sum(own) + cache_bytes
    (without, _), (plan, own) = (plan_for("v3", 24, 512, mode) for mode in ("lookup", "auto"))
    assert plan.offloads_mtp and plan.ram_bytes - without.ram_bytes == own.experts
    assert plan.vram_bytes <= 24 * GIB and plan.expert_slots < without.expert_slots


def test_auto_goes_without_the_layer_rather_than_put_experts_on_disk():
    assert not plan_for("glm-4.7-flash", None, 12, "auto")[0].uses_mtp
    assert plan_for("glm-4.7-flash", None, 12, "mtp")[0].uses_mtp


def test_plan_shows_the_layer(tmp_path):
    write_json(tmp_path / "config.json", {**SHAPES["glm-4.7-flash"], "num_nextn_predict_layers": 1})
    plan = "plan", tmp_path, "--vram", "24g", "--ram", "64g", "--context", 8192
    assert 0.3e9 < localmla_here(*plan, "--json").json()["mtp_bytes"] < 0.4e9
    assert "not loaded" in localmla_here(*plan, "--speculate", "off").out
