"""`bench`: speed on this computer."""

import contextlib
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from localmla.cli import common
from localmla.cli.settings import Settings
from localmla.engine.options import CHOICES, MAX_SEQUENCES
from localmla.engine.request import Sampling
from localmla.errors import InputError
from localmla.files import expanded
from localmla.quant.recipe import Recipe
from localmla.quant.recipe_file import make_recipe
from localmla.sizes import show_file_size
from localmla.store import install
from localmla.store.shape import shape_of
from localmla.tui.terminal import Terminal, write_table

if TYPE_CHECKING:
    from localmla.bench.measure import Measurement
    from localmla.checkpoint.reader import WeightSource


def bench(
    model: common.Model,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The prompt that is timed.")] = 512,
    tokens: Annotated[int, typer.Option(min=1, help="Tokens to decode.")] = 64,
    depth: Annotated[int, typer.Option(min=0, help="Tokens in the context before those.")] = 0,
    batch: Annotated[int, typer.Option(min=1, max=MAX_SEQUENCES, help="Sequences at once.")] = 1,
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Runs; the median counts.")] = 3,
    greedy: Annotated[
        bool, typer.Option("--greedy", help="Not with every sampling parameter.")
    ] = False,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Needs only the model's config.json.")
    ] = False,
    scheme: common.Scheme = None,
    group_size: common.GroupSize = None,
    routing: Annotated[
        Path | None, typer.Option(help="Replay the experts in a JSON trace.")
    ] = None,
    experts_in_vram: Annotated[float | None, typer.Option(help="Force this share.")] = None,
    pcie_share: Annotated[float | None, typer.Option(help="Force this share of misses.")] = None,
    placement: Annotated[
        str, common.choice(CHOICES["placement"], "adaptive or fixed.")
    ] = "adaptive",
    device: common.Device = None,
    threads: common.Threads = None,
    vram: common.Vram = None,
    ram: common.Ram = None,
    kv_cache: common.KvCache = None,
    base: common.Base = None,
    yes: common.Yes = False,
    as_json: common.Json = False,
) -> None:
    """Time prefill and decode on random tokens."""
    terminal, memory = Terminal(), {"vram": vram, "ram": ram, "kv_cache": kv_cache}
    options = dataclasses.replace(
        Settings.read(terminal).options(model, device=device, threads=threads, **memory),
        max_sequences=batch,
        experts_in_vram=experts_in_vram,
        pcie_share=pcie_share,
        placement=placement,
        speculate="off",
        keeps_history=False,
    )
    recipe = make_recipe(scheme, group_size)
    if recipe.scheme and not random_weights:
        raise InputError(
            f"--scheme goes with --random-weights. Real weights are named as MODEL:{recipe.name}."
        )
    if base and random_weights:
        raise InputError("--base goes with a GGUF file's real weights. Leave it out.")
    if random_weights:
        source = _random_weights(model, recipe, terminal)
    else:
        approve = common.approver(terminal, yes)
        source = install.runnable(model, terminal, approve, base).open(terminal)

    from localmla.bench.measure import FULL_SAMPLING, Workload, measure, random_trace
    from localmla.engine.offload.trace import read_trace
    from localmla.engine.planning.budget import Budget
    from localmla.engine.planning.footprint import Footprint
    from localmla.engine.planning.planner import PlanRequest, make_plan
    from localmla.engine.startup import start_engine

    sampling = Sampling() if greedy else FULL_SAMPLING
    workload = Workload(prompt_tokens, tokens, depth, batch, repeats, sampling)
    options = dataclasses.replace(options, context=workload.context)
    trace = read_trace(expanded(routing), source.architecture) if routing else None
    footprint = Footprint.of(source.architecture, source.format)
    if random_weights and not routing:
        plan = make_plan(footprint, Budget.of(options), PlanRequest.of(options, footprint))
        trace = random_trace(footprint) if plan.caches_experts else None
    with contextlib.closing(start_engine(source, options, terminal, trace=trace)) as engine:
        result = measure(engine, footprint, workload, terminal, is_traced=trace is not None)
    if as_json:
        asked = {"prompt_tokens": prompt_tokens, "tokens": tokens, "depth": depth, "batch": batch}
        common.print_json({**dataclasses.asdict(result), **asked})
    else:
        write_table(("", ""), _rows(result))


def _random_weights(model: str, recipe: Recipe, terminal: Terminal) -> "WeightSource":
    architecture, format_of, _ = shape_of(model, recipe, terminal)
    from localmla.quant.random_weights import RandomWeights

    return RandomWeights(architecture, format_of)


def _rows(result: "Measurement") -> list[tuple[str, str]]:
    bandwidth = f"{result.bandwidth_bytes_per_s / 1e9:.0f} GB/s"
    rows = [
        ("Kernels", result.kernels),
        ("Prefill", f"{result.prefill_tps:.1f} tokens/s"),
        ("Decode", f"{result.decode_tps:.1f} tokens/s"),
        ("Read per token", show_file_size(result.bytes_per_token)),
        ("Bandwidth used", f"{result.bandwidth_share:.0%} of a measured {bandwidth}"),
    ]
    if result.routing_evenness is not None:
        rows.append(("Routing evenness", f"{result.routing_evenness:.2f} (1 is even)"))
    if result.hit_rate is not None and result.ram_share is not None:
        rows.append(("Picks found in VRAM", f"{result.hit_rate:.0%}"))
        rows.append(("RAM bandwidth used", f"{result.ram_share:.0%}"))
    if result.experts_gpu_s is not None:
        spent = {
            "GPU": result.experts_gpu_s,
            "CPU": result.experts_cpu_s,
            "PCIe": result.experts_pcie_s,
        }
        shown = (f"{place} {1000 * (seconds or 0):.2f} ms" for place, seconds in spent.items())
        rows.append(("Experts, per token", ", ".join(shown)))
    return rows
