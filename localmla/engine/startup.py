"""From a source of weights to a running engine: choose the device, plan, load."""

import functools
import os

import torch

from localmla.checkpoint.reader import WeightSource
from localmla.engine.engine import Engine
from localmla.engine.kernels.cpu.backend import CpuKernels
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.model.decoder import Decoder
from localmla.engine.model.loading import Loader
from localmla.engine.model.mtp import PredictionLayer
from localmla.engine.offload.disk import DiskExperts
from localmla.engine.offload.spill import HostSpill
from localmla.engine.options import Options
from localmla.engine.planning.budget import Budget, ram_budget, vram_budget
from localmla.engine.planning.footprint import Footprint
from localmla.engine.planning.plan import CUDA_CONTEXT_BYTES, Plan, PlanRequest, make_plan
from localmla.engine.runner.cpu_runner import CpuRunner
from localmla.engine.runner.runner import Runner
from localmla.engine.runner.split_runner import SplitRunner
from localmla.errors import ResourceError
from localmla.platform.allocation import PAGE_BYTES, Arena
from localmla.platform.cpu import default_threads, usable_cores
from localmla.platform.gpu import other_gpu_user
from localmla.platform.gpu_check import GpuFacts
from localmla.platform.memory import available_ram, pin_limit
from localmla.reporting import Reporter

_CPU, _GPU = torch.device("cpu"), torch.device("cuda")


def start_engine(source: WeightSource, options: Options, reporter: Reporter) -> Engine:
    footprint = Footprint.of(source.architecture, source.format, bool(source.prediction_layers))
    vram_bytes = _vram_bytes(options, reporter) if uses_gpu(options.device, reporter) else None
    budget = Budget(vram_bytes, min(available_ram(), ram_budget(options)), pin_limit())
    wishes = PlanRequest(
        options.context,
        options.max_sequences,
        footprint.cache_type(options.kv_cache),
        options.experts_in_vram,
        options.shares_context,
        options.speculate,
    )
    plan = make_plan(footprint, budget, wishes)
    _announce(plan, footprint, reporter)
    try:
        return Engine(build_runner(source, footprint, plan, options, reporter))
    except torch.OutOfMemoryError:
        raise ResourceError(
            "The GPU ran out of memory while the model loaded. Close other programs that use it, "
            "or lower --vram."
        ) from None


def build_runner(
    source: WeightSource, footprint: Footprint, plan: Plan, options: Options, reporter: Reporter
) -> Runner:
    loader = _loader(source, footprint, plan)
    with reporter.task("Loading", source.architecture.layers) as advance:
        decoder = loader.load(min(usable_cores(), 8), lambda: advance(1))
        prediction = _prediction_layer(source, footprint, plan) if plan.predicts else None

    @functools.cache
    def cpu() -> CpuKernels:
        return cpu_kernels(options.threads or default_threads(beside_gpu=plan.gpu_layers > 0))

    held = plan.resident_experts + plan.ram_experts
    disk = (
        DiskExperts(loader, held, footprint.one_expert_bytes) if held < footprint.experts else None
    )
    spill = HostSpill(decoder, cpu(), disk) if plan.resident_experts < footprint.experts else None
    runner: Runner
    if not plan.gpu_layers:
        runner = CpuRunner(decoder, cpu(), plan, spill)
    elif plan.gpu_layers < len(decoder.layers):
        runner = SplitRunner(decoder, cpu(), gpu_kernels(footprint), plan, spill)
    else:
        runner = _gpu_runner(decoder, footprint, plan, spill, options, reporter)
    if prediction:
        spill = HostSpill(prediction.after(decoder), cpu()) if plan.predictor_spills else None
        runner.predict_with(prediction, spill)
    runner.warm_up(usable_cores(), reporter)
    return runner


def _gpu_runner(
    decoder: Decoder,
    footprint: Footprint,
    plan: Plan,
    spill: HostSpill | None,
    options: Options,
    reporter: Reporter,
) -> Runner:
    if not footprint.suits_triton or (spill and not plan.ring_slots):
        return Runner(decoder, gpu_kernels(footprint), plan, spill)

    from localmla.engine.runner.gpu_runner import GpuRunner

    runner = GpuRunner(decoder, gpu_kernels(footprint), plan)
    if spill:
        runner.offload_to(spill, options, reporter)
    return runner


def cpu_kernels(threads: int) -> CpuKernels:
    return CpuKernels(threads, os.environ.get("LOCALMLA_INSTRUCTION_SET"))


def gpu_kernels(footprint: Footprint) -> Kernels:
    if not footprint.suits_triton:
        return ReferenceKernels()

    from localmla.engine.kernels.gpu.backend import GpuKernels
    from localmla.engine.kernels.gpu.device import Device

    return GpuKernels(Device.current(), _GPU)


def _loader(source: WeightSource, footprint: Footprint, plan: Plan) -> Loader:
    layers, resident = source.architecture.layers, footprint.expert_bytes(plan.resident_experts)
    spill = Arena(footprint.expert_bytes(plan.ram_experts) + layers * PAGE_BYTES, _CPU, PAGE_BYTES)
    front_bytes = sum(footprint.layer_bytes[: plan.gpu_layers]) if plan.gpu_layers < layers else 0
    device = _GPU if plan.gpu_layers == layers else _CPU
    lookup_bytes = footprint.lookup_bytes * plan.embedding_in_ram
    main = Arena(footprint.dense_bytes - front_bytes - lookup_bytes + resident, device)
    lookup = Arena(lookup_bytes, _CPU) if lookup_bytes else None
    front = (Arena(front_bytes, _GPU), plan.gpu_layers) if front_bytes else None
    return Loader(source, main, spill, plan.resident_experts, plan.ram_experts, front, lookup)


def _prediction_layer(source: WeightSource, footprint: Footprint, plan: Plan) -> PredictionLayer:
    assert footprint.predictor
    spilled = footprint.predictor.experts * plan.predictor_spills
    device = _GPU if plan.gpu_layers == source.architecture.layers else _CPU
    main, spill = Arena(sum(footprint.predictor) - spilled, device), Arena(spilled, _CPU)
    return Loader(source, main, spill, 0 if spilled else footprint.experts).prediction_layer()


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
    architecture, in_vram = footprint.architecture, plan.experts_in_vram(footprint)
    if 0 < plan.gpu_layers < architecture.layers:
        reporter.notice(
            f"Only {plan.gpu_layers} of {architecture.layers} layers fit on the GPU. The others, "
            "and all experts, run on the CPU."
        )
    elif plan.gpu_layers and in_vram < 1:
        reporter.notice(f"At a full context, VRAM holds {in_vram:.0%} of the experts.")
    if plan.gpu_layers and not footprint.suits_triton:
        reporter.notice(
            "This model runs on plain torch, which is slow. The GPU's kernels take quantized or "
            "bf16 weights (see `localmla quantize`), in widths that 32 divides."
        )
    if on_disk := plan.experts_on_disk(footprint):
        reporter.notice(
            f"This model is larger than the memory: {on_disk:.0%} of its experts are read from "
            "disk whenever they are picked. That is slow."
        )
