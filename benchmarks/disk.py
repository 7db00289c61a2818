"""Times Qwen3-30B-A3B's shape with some of its experts on disk, against what the disk allows.

python -m benchmarks.disk PATH [--layers N] [--device cpu] [--shares 0.04 0.4]

Random weights are written to PATH unless it exists: as a folder, unless it ends in `.gguf`.
"""

import argparse
import contextlib
import dataclasses
import json
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from localmla.bench.measure import FULL_SAMPLING, prefill_tps, random_trace
from localmla.checkpoint.inventory import Inventory
from localmla.checkpoint.reader import Checkpoint
from localmla.engine.engine import Engine
from localmla.engine.options import Options
from localmla.engine.planning.budget import Budget
from localmla.engine.planning.estimate import Rates, decode_tps
from localmla.engine.planning.footprint import Footprint
from localmla.engine.planning.plan import SPARE_SLOTS, Plan
from localmla.engine.planning.planner import PlanRequest, make_plan
from localmla.engine.rates import MachineRates
from localmla.engine.request import Request
from localmla.engine.startup import load_runner
from localmla.formats.matrix import Matrix
from localmla.platform.cpu import usable_cores
from localmla.platform.disk import read_rate
from localmla.quant.compressed import quantization_config
from localmla.quant.writer import lay_out, write_index
from localmla.reporting import Reporter
from localmla.sizes import GIB
from tests.support.gguf_shapes import write_random_gguf
from tests.support.published import SHAPES, cut
from tests.support.shapes import random_model

SHAPE, VRAM_BYTES, THREADS = "qwen3-30b-a3b", 8 * GIB, 8
TOKENS, PROMPT, REPEATS = 32, 4096, 3
ALL_LAYERS = SHAPES[SHAPE]["num_hidden_layers"]


class Cost(NamedTuple):
    """Of a token, or of a prompt."""

    seconds: float
    disk_bytes: float


def write_model(path: Path, layers: int) -> None:
    if path.suffix == ".gguf":
        write_random_gguf(cut(SHAPE, layers), path)
        return
    source = random_model(SHAPE, layers)
    formats = {entry: source.format(entry) for entry in Inventory(source.architecture)}

    def write(shard) -> None:
        shard.create()
        for entry in shard.entries:
            if entry.role == "vector":
                dtype = getattr(torch, formats[entry].element)
                shard.write(entry, Matrix.plain(source.vector(entry).to(dtype)))
            else:
                shard.write(entry, source.matrix(entry))

    path.mkdir(parents=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, shards := lay_out(path, formats, ())))
    write_index(shards, path)
    config = {**cut(SHAPE, layers), "quantization_config": quantization_config(formats)}
    (path / "config.json").write_text(json.dumps(config))


def plan_for(footprint: Footprint, options: Options, on_disk: float) -> Plan:
    """With fewer layers, VRAM holds the same share of the experts as it does with all."""

    def plan(footprint: Footprint, share: float | None) -> Plan:
        budget = Budget(None if options.device == "cpu" else VRAM_BYTES, 1024 * GIB, 1024 * GIB)
        request = PlanRequest.of(options, footprint)
        return make_plan(footprint, budget, dataclasses.replace(request, experts_in_vram=share))

    whole = random_model(SHAPE, ALL_LAYERS)
    whole_footprint = Footprint.of(whole.architecture, whole.format)
    in_ram = plan(footprint, plan(whole_footprint, None).experts_in_vram(whole_footprint))
    if not on_disk:
        return in_ram
    slots = round(footprint.experts * (1 - on_disk) - in_ram.expert_slots / footprint.moe_layers)
    held = in_ram.ram_experts or in_ram.resident_experts
    spared = footprint.expert_bytes(held - slots) - SPARE_SLOTS * footprint.one_expert_bytes
    placement = {"resident_experts": 0, "ram_experts": slots}
    return dataclasses.replace(in_ram, **placement, ram_bytes=in_ram.ram_bytes - spared)


def open_engine(source: Checkpoint, options: Options, on_disk: float) -> Engine:
    footprint = Footprint.of(source.architecture, source.format)
    plan, trace = plan_for(footprint, options, on_disk), random_trace(footprint)
    return Engine(load_runner(source, footprint, plan, options, Reporter(), trace))


def median_cost(engine: Engine, work: Callable[[], object], repeats: int, units: int = 1) -> Cost:
    runs = []
    for _ in range(repeats):
        before, start_s = engine.runner.expert_report().disk_bytes, time.perf_counter()
        work()
        runs.append(
            (time.perf_counter() - start_s, engine.runner.expert_report().disk_bytes - before)
        )
    return Cost(*(statistics.median(column) / units for column in zip(*runs, strict=True)))


def token_cost(engine: Engine, tokens: int = TOKENS, repeats: int = REPEATS) -> Cost:
    """Over stretches of one reply. Another would repeat its picks, which the cache could learn."""
    forced = random.choices(range(engine.architecture.vocabulary), k=tokens * repeats + 8)
    sequence = engine.submit(Request([0], len(forced), FULL_SAMPLING, forced_tokens=forced))

    def step(count: int) -> None:
        for _ in range(count):
            engine.step()

    step(4)
    cost = median_cost(engine, lambda: step(tokens), repeats, tokens)
    while not sequence.ended:
        engine.step()
    return cost


def prompt_cost(engine: Engine, tokens: int = PROMPT, repeats: int = REPEATS) -> Cost:
    return median_cost(engine, lambda: prefill_tps(engine, tokens), repeats)


def cells(cost: Cost, in_ram: Cost, least_bytes: float, disk_rate: float) -> str:
    """The ratio counts the bytes that are on disk, and not those that were read."""
    ratio = cost.seconds / (in_ram.seconds + least_bytes / disk_rate)
    megabytes = f"{cost.disk_bytes / 1e6:.0f} ({least_bytes / 1e6:.0f})"
    return f"{cost.seconds * 1e3:.1f} | {megabytes} | {ratio:.2f}"


def bytes_on_disk(plan: Plan, footprint: Footprint) -> tuple[float, float]:
    """Of those that a token picks, and of all experts."""
    share = plan.experts_on_disk(footprint)
    return share * footprint.routed_bytes(1), share * footprint.expert_bytes(footprint.experts)


def options_for(device: str, prompt: int = PROMPT) -> Options:
    threads = min(THREADS, usable_cores())
    context = max(prompt + 1, 1024)
    return Options(device, context=context, threads=threads, speculate="off", keeps_history=False)


def time_shares(path: Path, options: Options, shares: list[float], prompt: int) -> None:
    source = Checkpoint(path)
    footprint = Footprint.of(source.architecture, source.format)
    largest = Path(max(source.files.values(), key=lambda file: file.nbytes).path)
    machine = MachineRates(footprint.bulk_format, options.threads, Reporter())
    rates = Rates(**machine.of_cpu(), **machine.of_gpu(), **machine.of_disk(largest))
    columns = "A token: ms | MB read (least) | Ratio | A prompt: the same three"
    print(f"| On disk | GB/s | {columns} | The estimate's error |")
    for share in (0, *shares):
        with contextlib.closing(open_engine(source, options, share)) as engine:
            prompt_cost(engine, prompt, 1)  # warms caches and clocks
            costs = token_cost(engine), prompt_cost(engine, prompt)
        if not share:
            in_ram = costs
        rate, least = read_rate(largest, seconds=1), bytes_on_disk(engine.plan, footprint)
        row = " | ".join(cells(*each, rate) for each in zip(costs, in_ram, least, strict=True))
        error = decode_tps(engine.plan, footprint, rates) * costs[0].seconds - 1
        print(f"| {share:.0%} | {rate / 1e9:.2f} | {row} | {error:+.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--layers", type=int, default=ALL_LAYERS)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--shares", type=float, nargs="+", default=(0.04, 0.4), help="on disk")
    parser.add_argument("--prompt", type=int, default=PROMPT)
    arguments = parser.parse_args()
    if not arguments.path.exists():
        write_model(arguments.path, arguments.layers)
    options = options_for(arguments.device, arguments.prompt)
    time_shares(arguments.path, options, arguments.shares, arguments.prompt)


if __name__ == "__main__":
    main()
