"""Times the engine's own loop on random tokens, and sets that against the memory's speed."""

import random
import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from localmla.engine.cache.layout import decode_bytes
from localmla.engine.engine import Engine
from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.planning.footprint import Footprint
from localmla.engine.planning.planner import GPU_CHUNKS
from localmla.engine.probes import read_bandwidth
from localmla.engine.request import Request, Sampling
from localmla.engine.scheduler.sequence import Sequence
from localmla.errors import LocalmlaError
from localmla.reporting import Reporter
from localmla.sizes import ceil_div

if TYPE_CHECKING:  # it imports Triton, which a computer with no GPU may lack
    from localmla.engine.offload.manager import OffloadManager

FULL_SAMPLING = Sampling(0.8, 40, 0.95, 0.05, 1.1, 0.1, 0.1, seed=0)
_TRACED_TOKENS = 4096


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int = 512
    tokens: int = 64
    depth: int = 0
    batch: int = 1
    repeats: int = 3
    sampling: Sampling = FULL_SAMPLING

    @property
    def reply_tokens(self) -> int:
        """The first sequences reply while the last are still read, so they need some to spare."""
        return self.tokens + 1 + ceil_div((self.batch - 1) * self.depth, GPU_CHUNKS[-1] // 2)

    @property
    def context(self) -> int:
        return max(self.prompt_tokens, max(self.depth, 1) + self.reply_tokens)


@dataclass(frozen=True)
class Measurement:
    kernels: str
    prefill_tps: float
    decode_tps: float  # of all sequences together
    bytes_per_token: int
    bandwidth_bytes_per_s: float
    bandwidth_share: float
    routing_evenness: float | None  # the picks' entropy over its maximum; None with no experts
    experts_in_vram: float
    # In decode, when a GPU has experts in RAM:
    hit_rate: float | None = None
    ram_share: float | None = None  # what the CPU reads of them, over its threads' plain speed
    # For a token, side by side. A layer that reads across PCIe counts there, and not for the GPU.
    experts_gpu_s: float | None = None
    experts_cpu_s: float | None = None
    experts_pcie_s: float | None = None


def measure(
    engine: Engine,
    footprint: Footprint,
    workload: Workload,
    reporter: Reporter,
    is_traced: bool = False,
) -> Measurement:
    """Closes the engine, to make room for the measure of bandwidth."""
    offload = cast("OffloadManager", engine.runner.offload) if engine.plan.caches_experts else None
    prefill, decode = [], []
    with reporter.task("Measuring", 2 * workload.repeats + 1) as advance:
        for _ in range(workload.repeats + 1):  # the first warms caches and clocks
            prefill.append(prefill_tps(engine, workload.prompt_tokens))
            advance(1)
        before = engine.runner.expert_report()
        for _ in range(workload.repeats):
            decode.append(_decode_tps(engine, workload))
            advance(1)
    decode_tps, hit_rate, on_cpu = statistics.median(decode), None, None
    busy_s, mixture = {}, engine.architecture.mixture
    if offload and mixture and before and (after := engine.runner.expert_report()):
        picks = after.uses.sum() - before.uses.sum()
        hit_rate = float((after.hits - before.hits) / picks)
        on_cpu = (after.decoded_on_cpu - before.decoded_on_cpu) / picks * footprint.routed_bytes(1)
        tokens = picks / len(engine.architecture.moe_visits) / mixture.top_k
        for name in ("gpu_s", "cpu_s", "pcie_s"):
            busy_s[f"experts_{name}"] = float(getattr(after, name) - getattr(before, name)) / tokens
    kernels, device = engine.runner.model.kernels, engine.runner.model.device
    evenness = None if is_traced else _evenness(engine)
    cpu, ram_share = offload.host.kernels if offload else None, None
    del offload
    engine.close()
    if on_cpu is not None:
        ram_share = float(decode_tps * on_cpu / read_bandwidth(torch.device("cpu"), cpu))
    bandwidth = read_bandwidth(device, kernels if isinstance(kernels, CpuKernels) else None)
    depth = workload.depth + workload.tokens // 2
    cached = decode_bytes(engine.architecture.cache_specs, engine.plan.cache_type, depth)
    token_bytes = int(footprint.step_bytes(workload.batch) / workload.batch + cached)
    return Measurement(
        kernels=kernels.name,
        prefill_tps=statistics.median(prefill[1:]),
        decode_tps=decode_tps,
        bytes_per_token=token_bytes,
        bandwidth_bytes_per_s=bandwidth,
        bandwidth_share=decode_tps * token_bytes / bandwidth,
        routing_evenness=evenness,
        experts_in_vram=engine.plan.experts_in_vram(footprint),
        hit_rate=hit_rate,
        ram_share=ram_share,
        **busy_s,
    )


def random_trace(footprint: Footprint) -> np.ndarray:
    """Picks that no forecast can foresee, as it could those of random routers."""
    mixture = footprint.architecture.mixture
    assert mixture
    merits = np.random.default_rng(0).random(
        (_TRACED_TOKENS, len(footprint.architecture.moe_visits), mixture.experts)
    )
    return merits.argsort()[..., : mixture.top_k].astype(np.int32)


def _random_tokens(engine: Engine, count: int) -> list[int]:
    return random.choices(range(engine.architecture.vocabulary), k=count)


def _run(engine: Engine, requests: list[Request]) -> list[Sequence]:
    """Steps until one of the requests ends."""
    sequences = [engine.submit(request) for request in requests]
    while not any(sequence.ended for sequence in sequences):
        engine.step()
    for sequence in sequences:
        engine.cancel(sequence)
        if sequence.events and isinstance(sequence.events[-1], LocalmlaError):
            raise sequence.events[-1]
    return sequences


def prefill_tps(engine: Engine, count: int) -> float:
    request = Request(_random_tokens(engine, count), 1, FULL_SAMPLING)
    return _run(engine, [request])[0].summary("length").prefill_tps


def _decode_tps(engine: Engine, workload: Workload) -> float:
    # Tokens are sampled, but random ones are fed: random weights would repeat one token for ever.
    count, depth = workload.reply_tokens, max(workload.depth, 1)
    requests = [
        Request(
            _random_tokens(engine, depth),
            count,
            workload.sampling,
            forced_tokens=_random_tokens(engine, count),
        )
        for _ in range(workload.batch)
    ]
    times_s = [sequence.token_times_s for sequence in _run(engine, requests)]
    engine.runner.model.advance_trace(count)
    start_s, end_s = max(times[0] for times in times_s), max(times[-1] for times in times_s)
    return sum(at_s > start_s for times in times_s for at_s in times) / (end_s - start_s)


def _evenness(engine: Engine) -> float | None:
    report = engine.runner.expert_report()
    if not report or report.uses.shape[1] == 1:
        return None
    usage = torch.from_numpy(report.uses).double()
    entropy = torch.special.entr(usage / usage.sum(1, keepdim=True)).sum(1).mean()
    return float(entropy / torch.tensor(usage.shape[1]).log())
