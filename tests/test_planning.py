"""Sizes, placement, and what the machine allows."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.shapes import SHAPES
from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.settings import Settings
from localmla.engine import host, startup
from localmla.engine.gpu_check import GpuFacts
from localmla.engine.plan import Footprint, cache_bytes_per_token, plan_for_cpu, plan_for_gpu
from localmla.errors import InputError, ResourceError
from localmla.quant.recipe import recipe_format
from localmla.reporting import Reporter
from localmla.sizes import GIB, parse_size

V2_LITE = parse_architecture(Settings(SHAPES["v2-lite"], "v2-lite"))
FOOTPRINT = Footprint.of(V2_LITE, lambda entry: recipe_format(V2_LITE, entry))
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
    assert cache_bytes_per_token(V2_LITE, "bfloat16") == 31104
    assert cache_bytes_per_token(V2_LITE, "fp8") < 0.51 * 31104


@given(st.integers(0, 30 * GIB), st.none() | st.integers(1, 163840), st.integers(1, 16))
def test_a_plan_fits_or_is_refused(vram, context, lanes):
    try:
        plan = plan_for_gpu(FOOTPRINT, vram, context, lanes, "bfloat16")
    except ResourceError as refusal:
        assert "--vram" in str(refusal)
        return
    held = FOOTPRINT.weight_bytes - FOOTPRINT.spilled_bytes(plan.resident_experts)
    assert held + plan.pages * 64 * 31104 < plan.device_bytes <= vram
    assert context in (None, plan.context)


def test_experts_spill_only_when_they_must():
    assert 0 < plan_for_gpu(FOOTPRINT, 4 * GIB, None, 1, "bfloat16").resident_experts < 64
    assert plan_for_gpu(FOOTPRINT, 11 * GIB, None, 1, "bfloat16").resident_experts == 64


def test_refusals_give_the_numbers():
    with pytest.raises(ResourceError, match=r"8\.8 GiB of RAM, and 4\.0 GiB"):
        plan_for_cpu(FOOTPRINT, 4 * GIB, None, 1, "bfloat16")
    with pytest.raises(InputError, match="163840"):
        plan_for_cpu(FOOTPRINT, 16 * GIB, 10**6, 1, "bfloat16")


def test_a_containers_limits_count(tmp_path):
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text(f"{GIB}\n")
    assert host.usable_cores(tmp_path) == 1 and host.available_ram(tmp_path) < GIB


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
    assert not startup._uses_gpu("auto", Reporter())
    with pytest.raises(ResourceError, match=fix):
        startup._uses_gpu("cuda", Reporter())
    assert "Running on the CPU" in caplog.text and GpuFacts.gather().problem in caplog.text


@pytest.mark.parametrize("card", [False, True])
def test_nothing_is_announced_when_all_is_as_expected(card, monkeypatch, caplog):
    monkeypatch.setattr(GpuFacts, "gather", lambda: dataclasses.replace(USABLE, card=card))
    assert startup._uses_gpu("auto", Reporter()) == card and not caplog.text
