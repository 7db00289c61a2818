"""Times localmla with offload beside other engines, in the same memory and with even, random picks.

python -m benchmarks.peers SHAPE FILE [--layers N] [--llama-cpp FOLDER] [--ik-llama-cpp FOLDER]

A folder holds that engine's `llama-bench` and libraries. Random weights are written to FILE unless
it exists. With fewer layers the vocabulary is cut alike, each engine keeps in VRAM the share of the
experts that it would of the whole model's, and speeds are scaled to the whole model.
"""

import argparse
import contextlib
import dataclasses
import functools
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.disk import token_cost
from benchmarks.gguf import layers_that_fit
from benchmarks.llama_bench import ON_GPU, Speeds, llama_bench
from benchmarks.llama_cache import PROMPT, REPEATS, TOKENS
from benchmarks.random_gguf import BULK, config_of
from localmla.bench.measure import prefill_tps, random_trace
from localmla.checkpoint.reader import Checkpoint
from localmla.engine.engine import Engine
from localmla.engine.options import Options
from localmla.engine.planning.budget import Budget
from localmla.engine.planning.footprint import Footprint
from localmla.engine.planning.plan import Plan
from localmla.engine.planning.planner import PlanRequest, make_plan
from localmla.engine.startup import load_runner
from localmla.platform.cpu import usable_cores
from localmla.reporting import Reporter
from localmla.sizes import GIB, ceil_div
from tests.support.gguf_shapes import declare_gguf, write_random_gguf
from tests.support.published import SHAPES

# GiB of VRAM and of RAM. The RAM holds all the experts, in each engine.
MEMORY = {"qwen3.8-flash-next": (12, 60), "v4-flash": (24, 192), "qwen3-30b-a3b": (8, 32)}
OPTIONS = Options("cuda", context=PROMPT, speculate="off", keeps_history=False)


class Case(NamedTuple):
    shape: str
    file: Path
    layers: int

    @property
    def kept(self) -> float:
        return self.layers / SHAPES[self.shape]["num_hidden_layers"]

    @property
    def vram(self) -> str:
        return f"{MEMORY[self.shape][0]}GiB"


def write_model(case: Case) -> None:
    config = config_of(case.shape, case.layers)
    config["vocab_size"] = round(config["vocab_size"] * case.kept) // 64 * 64
    if "eos_token_id" in config:
        config["eos_token_id"] = 0
    write_random_gguf(config, case.file, BULK[case.shape])


@functools.cache
def whole_footprint(shape: str) -> Footprint:
    with tempfile.TemporaryDirectory() as folder:
        declare_gguf(config_of(shape), file := Path(folder) / "whole.gguf", BULK[shape])
        source = Checkpoint(file)
        return Footprint.of(source.architecture, source.format)


def plan_for(case: Case) -> Plan:
    """The whole model's, with fewer of what all layers share."""
    whole, (vram, ram) = whole_footprint(case.shape), MEMORY[case.shape]
    budget = Budget(vram * GIB, ram * GIB, ram * GIB)
    plan = make_plan(whole, budget, PlanRequest.of(OPTIONS, whole))
    assert not plan.has_ram_matrices and not plan.reads_disk(whole)
    return dataclasses.replace(plan, expert_slots=int(plan.expert_slots * case.kept))


def open_engine(case: Case) -> Engine:
    source = Checkpoint(case.file)
    footprint = Footprint.of(source.architecture, source.format)
    trace = random_trace(footprint)
    return Engine(load_runner(source, footprint, plan_for(case), OPTIONS, Reporter(), trace))


def time_ours(engine: Engine, case: Case) -> None:
    token_cost(engine, TOKENS // 4, 1)
    before = engine.runner.expert_report()
    decode = case.kept / token_cost(engine, TOKENS, REPEATS).seconds
    after = engine.runner.expert_report()
    hits = (after.hits - before.hits) / (after.uses.sum() - before.uses.sum())
    print(f"localmla decodes at {decode:.1f}, with {hits:.1%} hits", flush=True)
    speeds = [case.kept * prefill_tps(engine, PROMPT) for _ in range(1 + REPEATS)][1:]
    chunk = engine.plan.chunk
    print(f"localmla prefills at {statistics.median(speeds):.0f}, in chunks of {chunk}", flush=True)


def time_fixed(case: Case, folder: Path, *flags: object, prompts: Sequence[int] = ()) -> Speeds:
    """With some layers' experts in VRAM for good: as many as fit if no cache or batch took room."""
    in_vram = round(layers_that_fit(whole_footprint(case.shape), case.vram) * case.kept)
    cores = usable_cores(logical=True)
    threads = f"{cores},{ceil_div(cores, 2)}"
    flags = *ON_GPU, "--n-cpu-moe", case.layers - in_vram, "-t", threads, *flags
    program = str(folder / "llama-bench")
    speeds = llama_bench(program, case.file, *flags, tokens=TOKENS // 2, prompts=prompts)
    return Speeds(case.kept * speeds.decode, [case.kept * tps for tps in speeds.prefills])


def time_llama_fixed(case: Case, folder: Path) -> None:
    speeds = time_fixed(case, folder, "-lm", "none", "-lzm", "on")
    print(f"llama.cpp decodes at {speeds.decode:.1f} with -ncmoe and no cache", flush=True)


def time_ik(case: Case, folder: Path) -> None:
    flags = "-mmp", 0, "-mqkv", 1, "-muge", 1  # pinned, and with merged matrices
    decode, [prefill] = time_fixed(case, folder, *flags, prompts=[PROMPT])
    print(f"ik_llama.cpp decodes at {decode:.1f}, and prefills at {prefill:.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("shape", choices=MEMORY)
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int, help="keep only so many")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER")
    parser.add_argument("--ik-llama-cpp", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    layers = arguments.layers or SHAPES[arguments.shape]["num_hidden_layers"]
    if not (case := Case(arguments.shape, arguments.file, layers)).file.exists():
        write_model(case)
    if len(Checkpoint(case.file).architecture.layers) != layers:
        parser.error(f"{case.file} does not have {layers} layers")
    print(torch.cuda.get_device_name(), flush=True)
    with contextlib.closing(open_engine(case)) as engine:
        time_ours(engine, case)
    torch.cuda.empty_cache()
    if folder := arguments.llama_cpp:
        flags = "--vram", case.vram, "--kept", str(case.kept)
        module = "benchmarks.llama_cache"  # in a process with no OpenMP of torch's
        subprocess.check_call([sys.executable, "-m", module, case.file, folder, *flags])
        time_llama_fixed(case, folder)
    if folder := arguments.ik_llama_cpp:
        time_ik(case, folder)


if __name__ == "__main__":
    main()
