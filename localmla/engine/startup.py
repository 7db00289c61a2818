"""From a source of weights to a running engine: choose the device, plan, load."""

import torch

from localmla.checkpoint.inventory import Inventory
from localmla.checkpoint.reader import WeightSource
from localmla.engine import host
from localmla.engine.cpu_runner import CpuRunner
from localmla.engine.decoder import Decoder
from localmla.engine.engine import Engine
from localmla.engine.experts.spill import HostSpill
from localmla.engine.gpu_check import GpuFacts
from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.loading import Loader
from localmla.engine.memory import Arena
from localmla.engine.options import Options
from localmla.engine.plan import (
    CUDA_CONTEXT_BYTES,
    CacheType,
    Footprint,
    Plan,
    check_ram,
    plan_for_cpu,
    plan_for_gpu,
)
from localmla.engine.runner import Runner
from localmla.errors import ResourceError
from localmla.reporting import Reporter
from localmla.sizes import GIB, show_memory

DESKTOP_VRAM_BYTES = 1 * GIB  # left free for other programs, unless --vram says otherwise
_CPU = torch.device("cpu")


def start_engine(source: WeightSource, options: Options, reporter: Reporter) -> Engine:
    footprint = Footprint.of(source.architecture, source.format)
    start = _start_on_gpu if _uses_gpu(options.device, reporter) else _start_on_cpu
    try:
        return Engine(start(source, footprint, options, reporter))
    except torch.OutOfMemoryError:
        raise ResourceError(
            "The GPU ran out of memory while the model loaded. Close other programs that use it, "
            "or lower --vram."
        ) from None


def _uses_gpu(device: str, reporter: Reporter) -> bool:
    if device == "cpu":
        return False
    facts = GpuFacts.gather()
    if facts.problem and device == "cuda":
        raise ResourceError(f"No GPU can be used: {facts.problem} --device cpu runs without one.")
    if facts.problem and facts.card:
        reporter.notice(f"Running on the CPU. The NVIDIA card is not used: {facts.problem}")
    return facts.problem is None


def _start_on_cpu(
    source: WeightSource, footprint: Footprint, options: Options, reporter: Reporter
) -> Runner:
    cache_type = _cache_type(source, options)
    plan = plan_for_cpu(footprint, host.available_ram(), options.context, options.lanes, cache_type)
    decoder = _load(source, footprint, plan, _CPU, reporter)
    return CpuRunner(decoder, _cpu_kernels(options), plan)


def _start_on_gpu(
    source: WeightSource, footprint: Footprint, options: Options, reporter: Reporter
) -> Runner:
    cache_type = _cache_type(source, options)
    plan = plan_for_gpu(footprint, _vram(options), options.context, options.lanes, cache_type)
    spilled_bytes = footprint.spilled_bytes(plan.resident_experts)
    check_ram(spilled_bytes, host.available_ram())
    if spilled_bytes:
        reporter.notice(
            f"{spilled_bytes / footprint.expert_bytes:.0%} of the experts "
            f"({show_memory(spilled_bytes)}) do not fit in VRAM, and run on the CPU."
        )
    decoder = _load(source, footprint, plan, torch.device("cuda"), reporter)
    spill = HostSpill(decoder, _cpu_kernels(options)) if spilled_bytes else None
    if not _suits_triton(source):
        reporter.notice(
            "This model runs on plain torch, which is slow. The GPU's kernels take quantized or "
            "bf16 weights (see `localmla quantize`), in widths that 32 divides."
        )
        return Runner(decoder, ReferenceKernels(), plan, spill)

    from localmla.engine.gpu_runner import GpuRunner
    from localmla.engine.kernels.gpu.backend import GpuKernels
    from localmla.engine.kernels.gpu.card import Card

    runner = GpuRunner(decoder, GpuKernels(Card.current(), torch.device("cuda")), plan, spill)
    runner.warm_up(host.usable_cores(), reporter)
    return runner


def _suits_triton(source: WeightSource) -> bool:
    return all(
        source.format(entry).element in ("int4", "int8", "bfloat16") and entry.shape[1] % 32 == 0
        for entry in Inventory(source.architecture)
        if entry.role not in ("vector", "router")
    )


def _vram(options: Options) -> int:
    """What the whole process may take."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    free += CUDA_CONTEXT_BYTES * 2 // 3  # that much of the context exists by now
    return min(free, options.vram_bytes(total) or free - DESKTOP_VRAM_BYTES)


def _cpu_kernels(options: Options) -> CpuKernels:
    return CpuKernels(options.threads or host.usable_cores())


def _needs_float32(source: WeightSource) -> bool:
    """Whether bf16 activations would be coarser than the weights."""
    output = Inventory(source.architecture).attention(0)["o_proj"]
    return source.format(output).element in ("float16", "float32")


def _cache_type(source: WeightSource, options: Options) -> CacheType:
    if options.kv_cache == "fp8":
        return "fp8"
    return "float32" if _needs_float32(source) else "bfloat16"


def _load(
    source: WeightSource, footprint: Footprint, plan: Plan, device: torch.device, reporter: Reporter
) -> Decoder:
    spilled_bytes = footprint.spilled_bytes(plan.resident_experts)
    main, spill = Arena(footprint.weight_bytes - spilled_bytes, device), Arena(spilled_bytes, _CPU)
    loader = Loader(source, main, spill, plan.resident_experts)
    with reporter.task("Loading", source.architecture.layers) as advance:
        return loader.load(min(host.usable_cores(), 8), lambda: advance(1))
