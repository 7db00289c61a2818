"""Sizes, placement, and what the machine allows."""

import dataclasses
import functools
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.settings import Settings
from localmla.engine import startup
from localmla.engine.cache.layout import bytes_per_token, decode_bytes
from localmla.engine.options import Options
from localmla.engine.planning import budget
from localmla.engine.planning.budget import Budget
from localmla.engine.planning.footprint import Footprint
from localmla.engine.planning.planner import PlanRequest, make_plan
from localmla.errors import InputError, ResourceError
from localmla.formats.format import Format
from localmla.platform import cpu, gpu
from localmla.platform.gpu_check import GpuFacts
from localmla.platform.memory import available_ram
from localmla.quant.recipe import recipe_format
from localmla.reporting import Reporter
from localmla.sizes import GIB, parse_size
from tests.support.published import SHAPES


@functools.cache
def footprint(shape):
    architecture = parse_architecture(Settings(SHAPES[shape], shape))
    return Footprint.of(architecture, lambda entry: recipe_format(architecture, entry))


FOOTPRINT = footprint("v2-lite")
V2_LITE = FOOTPRINT.architecture
USABLE = GpuFacts(True, False, "2.13.0", "13.0", (8, 6), True, True, True)


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("8GiB", 8 * GIB),
        (" 8g ", 8 * GIB),
        ("7.5 GB", 75 * 10**8),
        ("80%", 800),
        ("512mib", GIB // 2),
    ],
)
def test_sizes_as_people_type_them(text, nbytes):
    assert parse_size(text, 1000) == nbytes


@pytest.mark.parametrize("text", ["", "8", "-1g", "0g", "120%", "7,5GB", "lots"])
def test_sizes_that_are_unclear(text):
    with pytest.raises(InputError, match="8GiB"):
        parse_size(text, 1000)


def test_what_a_v2_lite_token_costs():
    assert FOOTPRINT.step_bytes(1) == pytest.approx(1.9e9, rel=0.02)
    assert bytes_per_token(V2_LITE.cache_specs, "bfloat16") == 31104
    assert bytes_per_token(V2_LITE.cache_specs, "fp8") < 0.51 * 31104


@pytest.mark.parametrize(
    ("vram", "served", "context", "sequences", "state_slots"),
    [
        (12, False, 131072, 1, 17),
        (12, True, 131072, 4, 29),
        (8, False, 32768, 1, 17),
        (8, True, 32768, 2, 13),
        (None, False, 262144, 1, 17),
        (None, True, 262144, 8, 46),
    ],
)
def test_recurrent_state_leaves_room_for_a_long_context(
    vram, served, context, sequences, state_slots
):
    """On a computer with 32 GiB of RAM. The server would like 16 sequences on a GPU, or else 8."""
    sizes, wanted = footprint("qwen3.6-35b-a3b"), (16 if vram else 8) if served else 1
    request = PlanRequest(None, wanted, shares_context=served, speculate="auto")
    plan = make_plan(sizes, Budget(vram and vram * GIB, 29 * GIB, 29 * GIB), request)
    assert plan.context >= context and plan.max_sequences == sequences
    assert plan.cache_layout(sizes.architecture).state_slots == state_slots
    assert not plan.experts_on_disk(sizes) and plan.gpu_layers(sizes) == (40 if vram else 0)


def test_a_token_reads_only_its_windows_and_moves_its_state_twice():
    gemma, qwen = (
        footprint(s).architecture.cache_specs for s in ("gemma-4-26b-a4b", "qwen3.6-35b-a3b")
    )
    assert decode_bytes(gemma, "bfloat16", 5000) == 5000 * 20480 + 1024 * 25 * 8 * 512 * 2
    assert decode_bytes(qwen, "bfloat16", 10) == 10 * 20480 + 2 * 30 * 4 * (
        32 * 128 * 128 + 3 * 8192
    )


def test_window_layers_do_not_grow_with_the_context():
    sizes = footprint("gemma-4-26b-a4b")
    plan = make_plan(
        sizes, Budget(8 * GIB, 29 * GIB, 29 * GIB), PlanRequest(None, 16, shares_context=True)
    )
    short, long = (
        dataclasses.replace(plan, context=context)
        .cache_layout(sizes.architecture)
        .nbytes("bfloat16")
        for context in (32768, 65536)
    )
    assert (
        plan.context >= 32768
        and bytes_per_token(sizes.architecture.cache_specs, "bfloat16") == 20480
    )
    assert long - short == 32768 * 20480


@given(
    st.sampled_from(["v2-lite", "mixtral", "minicpm3", "qwen3.6-35b-a3b", "gemma-4-26b-a4b"]),
    st.none() | st.integers(0, 300).map(lambda tenths: tenths * GIB // 10),
    st.integers(0, 400).map(lambda tenths: tenths * GIB // 10),
    st.none() | st.integers(1, 32768),
    st.integers(1, 16),
)
def test_a_plan_fits_or_is_refused(shape, vram, ram, context, lanes):
    sizes = footprint(shape)
    try:
        plan = make_plan(sizes, Budget(vram, ram), PlanRequest(context, lanes))
    except ResourceError as refusal:
        assert "iB of" in str(refusal) and "--context" in str(refusal)
        return
    assert (
        plan.vram_bytes <= (vram or 0) and plan.ram_bytes <= ram and context in (None, plan.context)
    )
    held = plan.resident_experts + plan.ram_experts
    assert 0 <= plan.resident_experts <= held <= sizes.experts
    assert (plan.ring_slots >= 2) == plan.caches_experts
    assert (plan.mode == "resident") == (plan.uses_gpu and plan.resident_experts == sizes.experts)
    if plan.reads_disk(sizes):  # experts reach a slot in VRAM only through one in RAM
        assert not (plan.resident_experts if plan.ram_experts else plan.expert_slots)
    moved = sizes.movable[len(sizes.movable) - plan.ram_layers :]
    assert all(layer.largest_bytes <= plan.staging_bytes for layer in moved)
    cache = (
        plan.cache_layout(sizes.architecture).full_pages
        * 64
        * bytes_per_token(sizes.architecture.cache_specs, "bfloat16")
    )
    copies = (plan.expert_slots + plan.ring_slots) * sizes.one_expert_bytes
    assert (
        sizes.dense_bytes + sizes.expert_bytes(held) + cache + copies
        < plan.vram_bytes + plan.ram_bytes
    )


def planned(shape, vram_gib, ram_gib, **wishes):
    return make_plan(
        footprint(shape),
        Budget(vram_gib and int(vram_gib * GIB), int(ram_gib * GIB)),
        PlanRequest(**wishes),
    )


def test_the_default_context_is_the_longest_that_leaves_a_pool():
    assert planned("glm-4.7-flash", 12, 64).context >= 32768
    assert planned("glm-4.7-flash", 24, 64).context >= 131072
    assert planned("glm-4.7-flash", 12, 64).expert_slots >= 2 * 4 * 46
    assert planned("v2-lite", 24, 64).resident_experts == 64


@functools.cache
def as_gguf(shape, experts):
    """Its other matrices have 8 bits. Where 256 does not divide a row, an expert's have 4."""

    def format_of(entry):
        if entry.role in ("vector", "router"):
            return Format("float32")
        bulk = "iq4_nl" if entry.shape[-1] % 256 else experts
        return Format.of_blocks(bulk if entry.role == "expert" else "q8_0")

    return Footprint.of(parse_architecture(Settings(SHAPES[shape], shape)), format_of)


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize(
    ("shape", "experts", "vram_gib", "ram_gib"),
    [("qwen3.8-flash-next", "iq3_xxs", 12, 60), ("v4-flash", "mxfp4", 24, 160)],
)
def test_a_sparse_model_gets_a_long_context_and_the_largest_chunk_on_one_card(
    shape, experts, vram_gib, ram_gib, served
):
    request = PlanRequest(None, 16 if served else 1, shares_context=served, speculate="auto")
    sizes = as_gguf(shape, experts)
    plan = make_plan(sizes, Budget(vram_gib * GIB, ram_gib * GIB), request)
    assert plan.context >= 65536 and plan.chunk == 4096 and plan.max_sequences > served
    assert not plan.has_ram_matrices and not plan.experts_on_disk(sizes)
    assert plan.vram_bytes <= vram_gib * GIB
    assert plan.expert_slots * sizes.one_expert_bytes > sizes.routed_bytes(1)


def test_deepseek_v3_fits_a_workstation():
    plan = planned("v3", 24, 512)
    assert (plan.mode, plan.ram_layers, plan.ram_experts) == ("cached", 0, 256)


def test_short_ram_and_vram_add_up():
    plan = planned("qwen3-30b-a3b", 12, 12, context=8192)
    assert plan.resident_experts > 0 and plan.resident_experts + plan.ram_experts == 128


def test_layers_that_do_not_fit_keep_the_graph_and_a_chunk_that_is_worth_streaming_for():
    for shape, vram_gib in (("v3", 8), ("qwen3-30b-a3b", 2.2)):
        plan = planned(shape, vram_gib, 512)
        assert plan.mode == "cached" and plan.ram_layers and plan.chunk >= 1024
    dense = planned("gemma-4-31b", 8, 32)
    assert dense.mode == "resident" and 0 < dense.ram_layers < 60 and dense.context == 8192


def test_a_context_that_the_card_cannot_hold_goes_to_the_cpu():
    assert planned("qwen3-8b", 4, 32, context=32768).mode == "cpu"


def test_with_no_slot_in_ram_experts_stay_in_vram():
    plan = planned("mixtral", 20, 4)
    assert plan.resident_experts > 3 and not (plan.ram_experts or plan.expert_slots)


def test_what_fits_nowhere_else_goes_to_the_disk():
    plan = planned("qwen3-30b-a3b", 8, 8)
    assert plan.mode == "cached" and 0.2 < plan.experts_on_disk(footprint("qwen3-30b-a3b")) < 0.6
    assert 0 < planned("v2-lite", None, 6).experts_on_disk(FOOTPRINT) < 1


def test_refusals_give_the_numbers():
    with pytest.raises(ResourceError, match=r"at least 2\.\d GiB of RAM, and 1\.0 GiB"):
        planned("v2-lite", None, 1)
    with pytest.raises(InputError, match="163840"):
        planned("v2-lite", None, 16, context=10**6)


@pytest.mark.parametrize("context", range(1000, 20000, 1500))
def test_the_ram_that_a_refusal_asks_for_is_enough(context):
    with pytest.raises(ResourceError) as refusal:
        planned("v2-lite", None, 1, context=context)
    [asked] = re.findall(r"at least (\S+ GiB)", str(refusal.value))
    make_plan(FOOTPRINT, Budget(None, parse_size(asked, 0)), PlanRequest(context))


def test_slow_cores_get_no_thread(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "usable_cores", lambda: 14)
    assert (cpu.default_threads(False, tmp_path), cpu.default_threads(True, tmp_path)) == (14, 13)
    (tmp_path / "cpu_core").mkdir()
    (tmp_path / "cpu_core/cpus").write_text("0-11\n")
    for number in range(12):
        (folder := tmp_path / f"system/cpu/cpu{number}/topology").mkdir(parents=True)
        (folder / "core_id").write_text(f"{number // 2}\n")
    assert cpu.default_threads(True, tmp_path) == 6


def test_two_servers_leave_a_thread_free_for_the_one_that_waits(monkeypatch):
    monkeypatch.setattr(cpu, "default_threads", lambda beside_gpu: 6)
    plans = planned("qwen3-30b-a3b", 8, 32), planned("qwen3-30b-a3b", 2.2, 32)
    for hardware_threads, expected in ((6, [6, 5]), (12, [6, 6])):
        monkeypatch.setattr(cpu, "usable_cores", lambda logical, n=hardware_threads: n)
        assert [budget.thread_budget(Options(), plan) for plan in plans] == expected


def test_another_localmla_on_the_gpu_is_noticed():
    code = "from localmla.platform import gpu; print(gpu.other_gpu_user(), flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1, text=True) as other:
        assert other.stdout.readline() == "None\n"
        assert gpu.other_gpu_user() == other.pid
        other.communicate("\n")
    assert gpu.other_gpu_user() is None


def test_a_containers_limits_count(tmp_path):
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text(f"{GIB}\n")
    assert cpu.usable_cores(tmp_path) == 1 and available_ram(tmp_path) < GIB


@pytest.mark.parametrize(
    ("fault", "fix"),
    [
        ({"torch_cuda": None, "capability": None}, "--force-reinstall 'torch===2.13.0'"),
        ({"capability": None}, r"driver \(580 or later\)"),
        ({"capability": (7, 5)}, "7.5.*RTX 30"),
        ({"hidden": True}, "CUDA_VISIBLE_DEVICES"),
        ({"triton": False}, "pip install triton"),
        ({"compiler": False}, "build-essential"),
        ({"headers": False}, r"python3\.\d+-dev"),
    ],
)
def test_an_unused_card_is_announced_with_its_fix(fault, fix, monkeypatch, caplog):
    monkeypatch.setattr(GpuFacts, "gather", lambda: dataclasses.replace(USABLE, **fault))
    assert not startup.uses_gpu("auto", Reporter())
    with pytest.raises(ResourceError, match=fix):
        startup.uses_gpu("cuda", Reporter())
    assert "Running on the CPU" in caplog.text and GpuFacts.gather().problem in caplog.text


@pytest.mark.parametrize("card", [False, True])
def test_nothing_is_announced_when_all_is_as_expected(card, monkeypatch, caplog):
    monkeypatch.setattr(GpuFacts, "gather", lambda: dataclasses.replace(USABLE, card=card))
    assert startup.uses_gpu("auto", Reporter()) == card and not caplog.text


def test_graphs_for_prompts_take_only_vram_that_the_experts_leave(monkeypatch):
    def plans():
        budgets = (Budget(tenths * GIB // 10, 64 * GIB) for tenths in range(40, 180, 3))
        return [make_plan(FOOTPRINT, each, PlanRequest()) for each in budgets]

    found = plans()
    monkeypatch.setattr("localmla.engine.planning.planner.GRAPH_TOKENS", ())
    for plan, without in zip(found, plans(), strict=True):
        assert (plan.mode, plan.context) == (without.mode, without.context)
        cache_bytes = plan.cache_layout(V2_LITE).nbytes(plan.cache_type)
        room = plan.expert_slots * FOOTPRINT.one_expert_bytes + cache_bytes
        if plan.caches_experts and room < FOOTPRINT.expert_bytes(FOOTPRINT.experts):
            assert plan == without
    assert {plan.mode for plan in found if plan.graph_tokens} == {"cached", "resident"}
