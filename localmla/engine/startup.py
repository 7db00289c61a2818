"""From a source of weights to a running engine: choose the device, plan, load and assemble."""

import functools
import importlib
import os
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import torch

from localmla.checkpoint.reader import WeightSource
from localmla.engine.cache.disk.cache import DiskCache
from localmla.engine.cache.disk.copier import Copier
from localmla.engine.cache.disk.identity import Stamp, model_key
from localmla.engine.cache.disk.store import Store
from localmla.engine.cache.disk.transfers import Transfers
from localmla.engine.engine import Engine
from localmla.engine.kernels.cpu import views
from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.model.decoder import Decoder
from localmla.engine.model.loading import Loader, RamMatrices
from localmla.engine.model.mtp import MtpLayer
from localmla.engine.offload.host import HostExperts
from localmla.engine.offload.matrices import RamMatrixKernels, pin_embedding, pin_matrices
from localmla.engine.offload.ram_cache import RamCache
from localmla.engine.offload.ram_only import RamOnlyOffload
from localmla.engine.offload.synchronous import SynchronousOffloader
from localmla.engine.options import Options
from localmla.engine.planning.budget import Budget, ram_budget, thread_budget, vram_budget
from localmla.engine.planning.footprint import Footprint
from localmla.engine.planning.plan import Plan
from localmla.engine.planning.planner import CUDA_CONTEXT_BYTES, PlanRequest, make_plan
from localmla.engine.rates import MachineRates
from localmla.engine.runner.assembly import Weights, cpu_runner, eager_runner, gpu_runner
from localmla.engine.runner.runner import Runner
from localmla.engine.speculation.speculator import Speculator
from localmla.errors import ResourceError
from localmla.platform.allocation import PAGE_BYTES, Arena
from localmla.platform.cpu import usable_cores
from localmla.platform.gpu import other_gpu_user
from localmla.platform.gpu_check import GpuFacts
from localmla.platform.memory import available_ram, pin_limit
from localmla.reporting import Reporter
from localmla.sizes import show_memory

if TYPE_CHECKING:  # they import Triton and CUDA, which a computer with no GPU may lack
    from localmla.engine.kernels.gpu.backend import GpuKernels
    from localmla.platform.cuda import Cuda

_CPU, _GPU = torch.device("cpu"), torch.device("cuda")
_MOST_LOADING_THREADS = 8


def start_engine(
    source: WeightSource,
    options: Options,
    reporter: Reporter,
    stamp: Stamp | None = None,
    trace: np.ndarray | None = None,
) -> Engine:
    """With the `stamp` of the model's folder, taken before it was opened, prefixes go to disk.

    For measuring, a `trace` replaces the routers' picks.
    """
    footprint = Footprint.of(source.architecture, source.format, bool(source.mtp_layers))
    plan = _plan(footprint, options, reporter)
    _announce(plan, footprint, reporter)
    try:
        runner = load_runner(source, footprint, plan, options, reporter, trace)
    except torch.OutOfMemoryError:
        raise ResourceError(
            "The GPU ran out of memory while the model loaded. Close other programs that use it, "
            "or lower --vram."
        ) from None
    speculator = Speculator.for_plan(plan, runner.draft, runner.is_draft_invariant)
    return Engine(runner, speculator, disk_cache(runner, stamp, reporter) if stamp else None)


def _plan(footprint: Footprint, options: Options, reporter: Reporter) -> Plan:
    """For the memory that is free now."""
    vram_bytes, pin_bytes = None, 0.0
    if uses_gpu(options.device, reporter):
        vram_bytes, pin_bytes = _vram_bytes(options, reporter), pin_limit()
    budget = Budget(vram_bytes, min(available_ram(), ram_budget(options)), pin_bytes)
    plan = make_plan(footprint, budget, PlanRequest.of(options, footprint))
    if vram_bytes is not None and not plan.uses_gpu:
        reporter.notice(
            f"Running on the CPU: {show_memory(vram_bytes)} of VRAM cannot hold this model's "
            f"working space and a context of {plan.context} tokens. A shorter --context, or "
            "--kv-cache fp8, may fit."
        )
    return plan


def load_runner(
    source: WeightSource,
    footprint: Footprint,
    plan: Plan,
    options: Options,
    reporter: Reporter,
    trace: np.ndarray | None = None,
) -> Runner:
    """Loads the weights to where the plan puts them, and picks the runner that suits the plan."""

    threads = thread_budget(options, plan)
    cpu = functools.cache(lambda: cpu_kernels(threads))
    _check_elements(footprint, plan)
    pcie_share = options.pcie_share
    if pcie_share is None and plan.has_ram_matrices:  # before the weights fill the memory
        pcie_share = MachineRates(footprint.bulk_format, threads, reporter).pcie_share()
    loader = _loader(source, footprint, plan)
    uses_triton = plan.mode in ("resident", "cached")
    with (
        reporter.task("Loading", len(footprint.layer_bytes)) as advance,
        ThreadPoolExecutor(1) as helper,
    ):
        if uses_triton:  # the loading threads seldom need the GIL, and Triton parses every kernel
            helper.submit(importlib.import_module, "localmla.engine.runner.warm_up")
        loading_threads = min(usable_cores(), _MOST_LOADING_THREADS)
        decoder = loader.load(plan.context, loading_threads, lambda: advance(1))
        weights = Weights(decoder, trace=trace)
        if plan.uses_mtp:
            mtp = _load_mtp(source, footprint, plan, decoder)
            in_ram = HostExperts(mtp.after(decoder), cpu()) if plan.offloads_mtp else None
            weights = Weights(decoder, mtp, SynchronousOffloader(in_ram) if in_ram else None, trace)
    cache = None
    if plan.reads_disk(footprint):
        cache = RamCache(source, plan.resident_experts, plan.ram_experts, _device(plan))
        decoder = cache.serving(decoder, as_resident=not plan.uses_gpu)
        weights = weights._replace(decoder=decoder)
    offloads = plan.uses_gpu and plan.resident_experts < footprint.experts
    host = HostExperts(decoder, cpu(), cache) if offloads else None

    def with_ram_matrices(kernels: Kernels, cuda: "Cuda") -> Kernels:
        memory = loader.moved.arena.memory
        is_pinned = pin_matrices(memory, cuda, plan, footprint, reporter)
        share = pcie_share or 0.0
        return RamMatrixKernels(kernels, cpu(), cuda, memory, is_pinned, share, plan, footprint)

    if uses_triton:
        triton, cuda = triton_kernels(), open_cuda()
        if plan.embedding_in_ram and not host:
            weights = weights._replace(decoder=pin_embedding(decoder, cuda))
        if plan.has_ram_matrices:
            weights = weights._replace(ram_matrix_kernels=with_ram_matrices(triton, cuda))
        return gpu_runner(weights, plan, triton, cuda, host, options, reporter)

    offload = RamOnlyOffload(decoder, cache, options.keeps_history, reporter) if cache else None
    if not plan.uses_gpu:
        return cpu_runner(weights, plan, cpu(), offload)
    kernels = gpu_kernels(footprint)
    if plan.has_ram_matrices:
        kernels = with_ram_matrices(kernels, open_cuda())
    offloader = SynchronousOffloader(host) if host else None
    return eager_runner(weights, plan, kernels, offloader, offload=offload)


def disk_cache(runner: Runner, stamp: Stamp, reporter: Reporter) -> DiskCache | None:
    """None if the model's files changed while they loaded."""
    if not stamp.is_current:
        return None
    model = runner.model
    long_rope = model.decoder.architecture.uses_long_rope(runner.plan.context)
    key = model_key(stamp, model.storage, model.kernels.name, long_rope)
    return DiskCache(Transfers(Store(), key, Copier(model.storage), runner.reclaim_pages, reporter))


def cpu_kernels(threads: int) -> CpuKernels:
    return CpuKernels(threads, os.environ.get("LOCALMLA_INSTRUCTION_SET"))


def gpu_kernels(footprint: Footprint) -> Kernels:
    return triton_kernels() if footprint.suits_triton else ReferenceKernels()


def triton_kernels() -> "GpuKernels":
    from localmla.engine.kernels.gpu.backend import GpuKernels
    from localmla.engine.kernels.gpu.device import Device

    return GpuKernels(Device.current(), _GPU)


def open_cuda() -> "Cuda":
    from localmla.platform.cuda import Cuda

    return Cuda()


def _check_elements(footprint: Footprint, plan: Plan) -> None:
    """Refuses, before any weight is read, a format that the kernels have no codec for."""
    for element in sorted(footprint.elements):
        views.element(element)
        if plan.uses_gpu and footprint.suits_triton:
            from localmla.engine.kernels.gpu.packed import codec_for

            codec_for(element)


def _loader(source: WeightSource, footprint: Footprint, plan: Plan) -> Loader:
    layers, resident = len(footprint.layer_bytes), footprint.expert_bytes(plan.resident_experts)
    offloaded = 0 if plan.reads_disk(footprint) else plan.ram_experts  # else a cache has them
    ram = Arena(footprint.expert_bytes(offloaded) + layers * PAGE_BYTES, _CPU, PAGE_BYTES)
    lookup_bytes = footprint.lookup_bytes * plan.embedding_in_ram
    moved_bytes = plan.ram_matrix_bytes(footprint)
    main = Arena(footprint.dense_bytes - moved_bytes - lookup_bytes + resident, _device(plan))
    lookup = Arena(lookup_bytes, _CPU) if lookup_bytes else None
    last_layers = range(layers - plan.ram_layers, layers)
    moved = RamMatrices(Arena(moved_bytes, _CPU), last_layers, plan.head_in_ram)
    return Loader(source, main, ram, plan.resident_experts, offloaded, moved, lookup)


def _device(plan: Plan) -> torch.device:
    return _GPU if plan.uses_gpu else _CPU


def _load_mtp(source: WeightSource, footprint: Footprint, plan: Plan, decoder: Decoder) -> MtpLayer:
    assert footprint.mtp
    offloaded = footprint.mtp.experts * plan.offloads_mtp
    main, ram = Arena(sum(footprint.mtp) - offloaded, _device(plan)), Arena(offloaded, _CPU)
    return Loader(source, main, ram, 0 if offloaded else footprint.experts).mtp_layer(decoder)


def uses_gpu(device: str, reporter: Reporter) -> bool:
    if device == "cpu":
        return False
    facts = GpuFacts.gather()
    if facts.problem and device == "cuda":
        raise ResourceError(f"No GPU can be used: {facts.problem} --device cpu runs without one.")
    if facts.problem and facts.card:
        reporter.notice(f"Running on the CPU. The NVIDIA card is not used: {facts.problem}")
    return facts.problem is None


def _vram_bytes(options: Options, reporter: Reporter) -> int:
    if other := other_gpu_user():
        reporter.notice(
            f"Another localmla (process {other}) holds the GPU. This one gets what is left."
        )
    try:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ResourceError(
            f"The GPU cannot be opened ({cause}). Close other programs, or use --device cpu."
        ) from None
    free += CUDA_CONTEXT_BYTES * 2 // 3  # that much of the context exists by now
    return min(free, vram_budget(options, free, total))


def _announce(plan: Plan, footprint: Footprint, reporter: Reporter) -> None:
    if plan.has_ram_matrices:
        reporter.notice(
            f"{show_memory(plan.ram_matrix_bytes(footprint))} of the weights that every token "
            "reads do not fit in VRAM, and are read from RAM."
        )
    if plan.uses_gpu and (in_vram := plan.experts_in_vram(footprint)) < 1:
        reporter.notice(f"At a full context, VRAM holds {in_vram:.0%} of the experts.")
    if plan.mode == "torch":
        reporter.notice(
            "This model runs on plain torch, which is slow. The GPU's kernels take quantized or "
            "bf16 weights (see `localmla quantize`), in widths that 32 divides."
        )
    if on_disk := plan.experts_on_disk(footprint):
        reporter.notice(
            f"This model is larger than the memory: {on_disk:.0%} of its experts are on disk at "
            "any time, and are read when they are picked."
        )
