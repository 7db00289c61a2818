"""Times the engine's own loop on random tokens, and sets that against the memory's speed."""

import random
import statistics
import time
from dataclasses import dataclass

import torch

from localmla.engine.engine import Engine, summarize
from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.memory import allocate
from localmla.engine.plan import GPU_CHUNKS, Footprint, cache_bytes_per_token
from localmla.engine.request import Request, Sampling
from localmla.engine.scheduler import Job
from localmla.errors import LocalmlaError
from localmla.reporting import Reporter
from localmla.sizes import MIB, ceil_div

EVERY_KNOB = Sampling(0.8, 40, 0.95, 0.05, 1.1, 0.1, 0.1, seed=0)
_PROBE_BYTES = 512 * MIB  # beyond any cache


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int = 512
    tokens: int = 64
    depth: int = 0
    batch: int = 1
    repeats: int = 3
    sampling: Sampling = EVERY_KNOB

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
    experts_in_ram: float  # the share that a GPU leaves to the CPU


def measure(
    engine: Engine, footprint: Footprint, workload: Workload, reporter: Reporter
) -> Measurement:
    """Closes the engine, to make room for the measure of bandwidth."""
    tokens = _RandomTokens(engine)
    prefill, decode = [], []
    with reporter.task("Measuring", workload.repeats + 1) as advance:
        _run(engine, [Request(tokens(workload.prompt_tokens), 1)])  # warms caches and clocks
        advance(1)
        for _ in range(workload.repeats):
            request = Request(tokens(workload.prompt_tokens), 1, workload.sampling)
            prefill.append(summarize(_run(engine, [request])[0], "length").prefill_tps)
            decode.append(_decode_tps(engine, workload, tokens))
            advance(1)
    kernels, device, evenness = engine.runner.kernels, engine.runner.device, _evenness(engine)
    engine.close()
    bandwidth = _bandwidth(device, kernels if isinstance(kernels, CpuKernels) else None)
    cached = (workload.depth + workload.tokens // 2) * cache_bytes_per_token(
        engine.architecture, engine.plan.cache_type
    )
    token_bytes = int(footprint.step_bytes(workload.batch) / workload.batch + cached)
    spilled_bytes = footprint.spilled_bytes(engine.plan.resident_experts)
    return Measurement(
        kernels=kernels.name,
        prefill_tps=statistics.median(prefill),
        decode_tps=statistics.median(decode),
        bytes_per_token=token_bytes,
        bandwidth_bytes_per_s=bandwidth,
        bandwidth_share=statistics.median(decode) * token_bytes / bandwidth,
        routing_evenness=evenness,
        experts_in_ram=spilled_bytes / (footprint.expert_bytes or 1),
    )


class _RandomTokens:
    def __init__(self, engine: Engine) -> None:
        self._vocabulary = range(engine.architecture.vocabulary)
        self._random = random.Random(0)

    def __call__(self, count: int) -> list[int]:
        return self._random.choices(self._vocabulary, k=count)


def _run(engine: Engine, requests: list[Request]) -> list[Job]:
    """Until one of them ends."""
    jobs = [engine.submit(request) for request in requests]
    while not any(job.ended for job in jobs):
        engine.step()
    for job in jobs:
        engine.cancel(job)
        if job.events and isinstance(job.events[-1], LocalmlaError):
            raise job.events[-1]
    return jobs


def _decode_tps(engine: Engine, workload: Workload, tokens: _RandomTokens) -> float:
    # Tokens are sampled, but random ones are fed: random weights would repeat one token for ever.
    count, depth = workload.reply_tokens, max(workload.depth, 1)
    requests = [
        Request(tokens(depth), count, workload.sampling, script=tokens(count))
        for _ in range(workload.batch)
    ]
    times_s = [job.token_times_s for job in _run(engine, requests)]
    start_s, end_s = max(own[0] for own in times_s), max(own[-1] for own in times_s)
    return sum(at_s > start_s for own in times_s for at_s in own) / (end_s - start_s)


def _evenness(engine: Engine) -> float | None:
    routers = [layer.router for layer in engine.runner.decoder.layers if layer.router]
    if not routers or routers[0].mixture.experts == 1:
        return None
    usage = torch.stack([router.usage for router in routers]).double()
    entropy = torch.special.entr(usage / usage.sum(1, keepdim=True)).sum(1).mean()
    return float(entropy / torch.tensor(usage.shape[1]).log())


def _bandwidth(device: torch.device, cpu: CpuKernels | None) -> float:
    """The best of a few plain reads, in bytes per second."""
    words = allocate(_PROBE_BYTES, device).view(torch.int64).fill_(1)
    reads = 1 if cpu else 20
    times_s = []
    for _ in range(5):
        start_s = time.perf_counter()
        sums = [cpu.read_memory(words) if cpu else words.sum() for _ in range(reads)]
        assert int(sums[-1]) == len(words)  # this also waits for a GPU
        times_s.append(time.perf_counter() - start_s)
    return reads * _PROBE_BYTES / min(times_s)
