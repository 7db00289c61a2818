"""`doctor` on this computer, and on one that is made to be broken."""

import dataclasses
import json
import sys

import pytest
import torch

from localmla.doctor import devices, kernels
from localmla.doctor.lockstep import operation_errors
from localmla.doctor.report import Report
from localmla.engine.kernels.cpu.backend import CpuKernels, instruction_sets
from localmla.engine.kernels.interface import Kernels
from localmla.platform import cpu
from localmla.platform.gpu_check import GpuFacts
from localmla.reporting import Reporter
from localmla.sizes import GIB, MIB
from tests.support.cli import localmla_here
from tests.support.cuda import FakeCuda
from tests.support.nvidia import fit_two_cards

OPERATIONS = {name for name in vars(Kernels) if not name.startswith("_")}
# On the CPU, each of these is also a step of another.
PART_OF = {"convolve": "relative_attention", "mix_sums": "gate_messages"}
ON_CPU = "doctor", "--device", "cpu", "--threads", 1


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(devices, "PROBE_BYTES", 8 * MIB)
    monkeypatch.setattr(devices, "_UPLOAD_BYTES", MIB)
    monkeypatch.setattr(kernels, "_CASES", kernels._CASES[: len(kernels._KINDS)])
    monkeypatch.setattr(kernels, "_PROMPT_TOKENS", 15)
    monkeypatch.setattr(kernels, "_DECODED_TOKENS", 1)


_CALLED = {}


def operations_of(case):
    family = case[0]["model_type"]
    if family not in _CALLED:
        _CALLED[family] = set(operation_errors(kernels._model(*case), CpuKernels(1), [0, 1, 2], 2))
    return _CALLED[family]


def findings(result):
    return " | ".join(f"{f['kind']}: {f['text']}" for f in json.loads(result.out)["findings"])


def spoil(monkeypatch, operation, only_on=""):
    """Its result is 5% too large. The sampler and the indexer choose far from the right ones."""
    sound = getattr(CpuKernels, operation)

    def spoilt(self, first, *rest):
        if only_on not in self.name:
            return sound(self, first, *rest)
        if operation.startswith(("add_", "join_")):
            before = first.clone()
            sound(self, first, *rest)
            first += 0.05 * (first - before)
            return None
        if operation == "select_keys":
            first = -first
        result = sound(self, first, *rest)
        if operation == "select_keys":
            return result
        if operation == "compress":
            rest[1][0].rows.mul_(1.05)
            return None
        if operation == "cap":
            first *= 1.05
            return None
        if operation in ("project_each", "activate_low_rank", "weigh_streams"):
            return [part * 1.05 for part in result]
        if operation == "route":
            return result._replace(weights=result.weights * 1.05)
        return (result + 250) % 500 if operation in ("sample", "fill_in") else result * 1.05

    monkeypatch.setattr(CpuKernels, operation, spoilt)


def test_this_computer_is_sound():
    report = localmla_here(*ON_CPU, "--json").json()
    assert report["ok"] and report["cpu_kernels"] == dict.fromkeys(OPERATIONS, True)
    assert report["instruction_set"] == instruction_sets()[0]
    assert report["usable_cores"] == cpu.usable_cores()
    assert report["ram_bytes_per_s"] > 0 < report["free_disk_bytes"]


@pytest.mark.gpu
def test_this_gpu_is_sound():
    report = localmla_here("doctor", "--device", "cuda", "--json").json()
    assert report["ok"] and report["gpu_kernels"] == dict.fromkeys(OPERATIONS, True)
    assert report["driver"] and 1e9 < report["pcie_bytes_per_s"] < 1e12


@pytest.mark.parametrize("operation", sorted(OPERATIONS))
def test_a_spoilt_kernel_is_found_and_no_other_is_blamed(quick, monkeypatch, operation):
    case = next(case for case in kernels._CASES if operation in operations_of(case))
    monkeypatch.setattr(kernels, "_CASES", [case])
    spoil(monkeypatch, operation)
    differences = kernels.check_kernels(CpuKernels(1), Reporter())
    blamed = {each.operation for each in differences if each.is_wrong}
    assert blamed == {operation, PART_OF.get(operation, operation)}


def test_a_kernel_that_gives_nans_is_found(quick, monkeypatch):
    sound = CpuKernels.grouped_attention
    monkeypatch.setattr(CpuKernels, "grouped_attention", lambda *given: sound(*given) * torch.nan)
    differences = kernels.check_kernels(CpuKernels(1), Reporter())
    assert {each.operation for each in differences if each.is_wrong} == {"grouped_attention"}


def test_a_kernel_that_leaves_a_wrong_state_is_found(quick, monkeypatch):
    sound = CpuKernels.gated_delta

    def forgetful(self, projected, heads, cache, batch):
        result = sound(self, projected, heads, cache, batch)
        cache.tensors[1][batch.state_writes[0]] *= 0.9
        return result

    monkeypatch.setattr(CpuKernels, "gated_delta", forgetful)
    differences = kernels.check_kernels(CpuKernels(1), Reporter())
    assert {each.operation for each in differences if each.is_wrong} == {"gated_delta"}


def test_a_wrong_kernel_fails_the_command_with_a_way_round_it(quick, monkeypatch):
    best, *others = instruction_sets()
    spoil(monkeypatch, "latent_attention", only_on=f"({best},")
    result = localmla_here(*ON_CPU)
    assert result.status == 1 and f"{len(OPERATIONS) - 1} of {len(OPERATIONS)} match" in result.out
    assert "wrong results: latent_attention in int4, off by 5." in result.out
    assert not others or f"LOCALMLA_INSTRUCTION_SET={others[0]}, which passes" in result.out


def test_the_block_holds_no_secret(quick, home, monkeypatch):
    home.mkdir()
    (home / "config.toml").write_text('api_key = "secret"\nsystem = "secret"\ncontext = 77')
    monkeypatch.setenv("HOME", str(home.parent))
    for name in ("HF_TOKEN", "HF_ENDPOINT", "LOCALMLA_HOST", "LOCALMLA_OTHER"):
        monkeypatch.setenv(name, "secret")
    result = localmla_here(*ON_CPU)
    assert result.out.startswith("```") and "free for ~/home" in result.out
    assert "HF_TOKEN is set" in result.out and "api_key is set" in result.out
    assert "context=77" in result.out and "secret" not in result.out + result.err
    (home / "config.toml").write_text('api_key = ["secret"]')
    result = localmla_here(*ON_CPU, "--json")
    assert "wrong: In ~/home/config.toml" in findings(result) and "secret" not in result.out


def test_each_problem_comes_with_its_fix(quick, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LOCALMLA_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(cpu, "usable_cores", lambda: 1)
    monkeypatch.setattr(devices, "read_bandwidth", lambda *_: 1e9)
    facts = GpuFacts(True, False, "2.11.0", "13.0", None, True, True, True)
    monkeypatch.setattr(GpuFacts, "gather", lambda: facts)
    result = localmla_here("doctor", "--threads", 2, "--json")
    for fix in ("set LOCALMLA_HOME", "Set threads to 1", "each memory channel", "580 or later"):
        assert fix in findings(result)
    facts = dataclasses.replace(facts, card=False)
    result = localmla_here("doctor", "--threads", 1, "--device", "cuda", "--json")
    assert result.status == 1 and "wrong: The device is cuda" in findings(result)


def test_an_extension_that_does_not_load_is_reported(monkeypatch):
    monkeypatch.delattr("localmla.doctor.devices")
    monkeypatch.setitem(sys.modules, "localmla.doctor.devices", None)
    result = localmla_here("doctor")
    assert result.status == 1 and "Install localmla again" in result.out and "Cores" in result.out


def test_a_cards_checks_with_the_cpu_standing_in(quick, tmp_path, monkeypatch):
    fit_two_cards(monkeypatch)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2 * GIB, 8 * GIB))
    monkeypatch.setattr(devices, "_SLOW_PCIE", 1e15)
    spoil(monkeypatch, "route")
    devices.check_card(report := Report(), CpuKernels(1), FakeCuda(), Reporter())
    assert "(generation 3, 4 lanes)" in dict(report.rows)["PCIe bandwidth"]
    assert [finding.kind for finding in report.findings] == ["slow", "slow", "wrong"]
    assert not report.facts["gpu_kernels"]["route"] and report.facts["gpu_kernels"]["embed"]
