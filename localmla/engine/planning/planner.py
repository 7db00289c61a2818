"""Decides how much of a model goes where: a pure function from sizes to a `Plan`."""

import contextlib
import dataclasses
from dataclasses import dataclass

from localmla.checkpoint.cache_specs import CacheType
from localmla.engine.options import Options
from localmla.engine.planning.budget import Budget
from localmla.engine.planning.footprint import Footprint, MtpBytes, rope_bytes, workspace_bytes
from localmla.engine.planning.plan import DISK_SLOTS, Plan
from localmla.errors import InputError, ResourceError
from localmla.sizes import MIB, show_memory

CPU_CHUNK = 512
GPU_CHUNKS = (4096, 2048, 1024, 512, 256)  # the largest whose working space fits is taken
CUDA_CONTEXT_BYTES = 768 * MIB
_PROCESS_BYTES, _CUDA_PROCESS_BYTES = 400 * MIB, 1792 * MIB  # of RAM, for Python and its libraries
_RING_BYTES = 256 * MIB
_SHORTEST_CONTEXT = 2048
_CRAMPED_CONTEXT = 8192  # for a model that is slow anyway, because it does not fit
_FEWEST_SHARING = 2  # sequences, so that an agent's short request need not wait for its long one
_SHARE_FOR_SEQUENCES = 12  # the states and windows of all but one may take 1/12 of the memory
_ROOMY_CONTEXT = 32768  # a coding agent needs so much, and more than it needs spare snapshots


@dataclass(frozen=True)
class PlanRequest:
    context: int | None = None  # None: the longest that leaves the experts room to work
    max_sequences: int = 1  # if they share the context, the plan may take fewer
    cache_type: CacheType = "bfloat16"
    experts_in_vram: float | None = None  # forces this share, for measuring
    shares_context: bool = False
    speculate: str = "off"
    is_lean: bool = False

    @classmethod
    def of(cls, options: Options, footprint: Footprint) -> "PlanRequest":
        return cls(
            options.context,
            options.max_sequences,
            footprint.cache_type(options.kv_cache),
            options.experts_in_vram,
            options.shares_context,
            options.speculate,
        )

    def blank_plan(self, context: int, chunk: int) -> Plan:
        """One that places no weights yet."""
        return Plan(
            context,
            self.max_sequences,
            chunk,
            self.cache_type,
            0,
            shares_context=self.shares_context,
            is_lean=self.is_lean,
            speculate=self.speculate,
        )


def make_plan(footprint: Footprint, budget: Budget, request: PlanRequest) -> Plan:
    """Recurrent state and windows are held for each sequence, snapshot and draft token.

    So a model that has them may get fewer of each, where memory is short.
    """
    if request.speculate == "mtp" and not footprint.mtp:
        raise InputError(
            "This model has no layer for multi-token prediction. Choose --speculate lookup or auto."
        )
    architecture = footprint.architecture
    longest = request.blank_plan(request.context or architecture.max_context, CPU_CHUNK)
    if not dataclasses.replace(longest, max_sequences=1).cache_layout(architecture).snapshots:
        return _plan(footprint, budget, request)
    counts = [request.max_sequences] * 2
    if request.shares_context:
        affordable = _affordable_sequences(longest, footprint, budget)
        counts = [affordable, min(affordable, _FEWEST_SHARING), 1]
    *roomier, leanest = (
        dataclasses.replace(request, max_sequences=count, is_lean=number > 0)
        for number, count in enumerate(counts)
    )
    plans = []
    for each in roomier:
        with contextlib.suppress(ResourceError):
            plans.append(_plan(footprint, budget, each))
    plans.append(_plan(footprint, budget, leanest))
    return max(plans, key=lambda plan: _comfort(plan, footprint))  # the first of equals


def _affordable_sequences(plan: Plan, footprint: Footprint, budget: Budget) -> int:
    def cache_bytes(sequences: int) -> int:
        fewer = dataclasses.replace(plan, max_sequences=sequences)
        return fewer.cache_layout(footprint.architecture).nbytes(plan.cache_type)

    most_bytes = cache_bytes(1) + (budget.vram_bytes or budget.ram_bytes) // _SHARE_FOR_SEQUENCES
    sequences = plan.max_sequences
    while sequences > _FEWEST_SHARING and cache_bytes(sequences) > most_bytes:
        sequences //= 2
    return sequences


def _comfort(plan: Plan, footprint: Footprint) -> tuple[float, ...]:
    return plan.gpu_layers, -plan.experts_on_disk(footprint), min(plan.context, _ROOMY_CONTEXT)


def _plan(footprint: Footprint, budget: Budget, request: PlanRequest) -> Plan:
    """`auto` takes the MTP layer unless that shortens the context or slows down a plain step."""
    plan = _Planner(footprint, budget, request, request.speculate == "mtp").plan()
    if request.speculate == "auto" and footprint.mtp:
        with contextlib.suppress(ResourceError):
            with_mtp = _Planner(footprint, budget, request, True).plan()
            if _essentials(with_mtp) == _essentials(plan):
                return with_mtp
    return plan


def _essentials(plan: Plan) -> tuple[int, ...]:
    return plan.context, plan.gpu_layers, plan.resident_experts, plan.ram_experts


class _Planner:
    def __init__(
        self, footprint: Footprint, budget: Budget, request: PlanRequest, uses_mtp: bool
    ) -> None:
        self.vram_bytes, self.uses_mtp = budget.vram_bytes, uses_mtp
        self.mtp = (uses_mtp and footprint.mtp) or MtpBytes()
        self.footprint, self.ram_bytes, self.request = footprint, budget.ram_bytes, request
        self.architecture, self.pin_bytes = footprint.architecture, budget.pin_bytes
        self.all_experts = footprint.expert_bytes(footprint.experts)
        self.contexts = _contexts(self.architecture.max_context, request.context)
        self.cramped = next((c for c in self.contexts if c <= _CRAMPED_CONTEXT), self.contexts[-1])

    def plan(self) -> Plan:
        if self.vram_bytes is None:
            return self.on_cpu()
        return self.on_gpu(self.vram_bytes) or self.split(self.vram_bytes)

    def on_cpu(self) -> Plan:
        fixed = _PROCESS_BYTES + self.footprint.dense_bytes + self._workspace(CPU_CHUNK)
        fixed += sum(self.mtp)
        room = self.ram_bytes - fixed - self.all_experts
        context = next(
            (c for c in self.contexts if self._cache(c, CPU_CHUNK) <= room), self.cramped
        )
        plan = self._with_ram(
            self._blank(context, CPU_CHUNK), fixed + self._cache(context, CPU_CHUNK)
        )
        return dataclasses.replace(plan, resident_experts=plan.ram_experts, ram_experts=0)

    def on_gpu(self, vram_bytes: int) -> Plan | None:
        """None if not even the weights besides the experts fit."""
        footprint = self.footprint
        room = vram_bytes - CUDA_CONTEXT_BYTES - footprint.dense_bytes - self.mtp.dense
        most = min(room // 3, room - self._cache(self.contexts[-1], GPU_CHUNKS[0]))
        chunk = next((c for c in GPU_CHUNKS if self._chunk_bytes(c) <= most), GPU_CHUNKS[-1])
        room -= self._workspace(chunk)
        # The context may not take the VRAM that holds the experts that a few tokens pick.
        pool = min(self.all_experts, 2 * footprint.routed_bytes(1) + _RING_BYTES, room // 2)
        context = next(
            (c for c in self.contexts if self._cache(c, chunk) <= room - pool), self.contexts[-1]
        )
        room -= self._cache(context, chunk)
        if room < 0:
            return None
        plan = dataclasses.replace(
            self._blank(context, chunk), gpu_layers=len(self.architecture.layers)
        )
        in_ram = self.mtp.experts * (room < self.all_experts + self.mtp.experts)
        room -= self.mtp.experts - in_ram
        plan = self._with_experts(plan, room, self.ram_bytes - _CUDA_PROCESS_BYTES - in_ram)
        copies = (plan.expert_slots + plan.ring_slots) * footprint.one_expert_bytes
        used = vram_bytes - room + footprint.expert_bytes(plan.resident_experts) + copies
        moved = footprint.lookup_bytes * plan.embedding_in_ram
        plan = dataclasses.replace(plan, vram_bytes=used - moved, offloads_mtp=in_ram > 0)
        return self._with_ram(plan, _CUDA_PROCESS_BYTES + moved + in_ram)

    def split(self, vram_bytes: int) -> Plan:
        """The first layers on the GPU, without their experts, and all else on the CPU."""
        layer_cache = self._cache(self.cramped, GPU_CHUNKS[-1]) // len(self.architecture.layers)
        sizes = [nbytes + layer_cache for nbytes in self.footprint.layer_bytes]
        used, layers = CUDA_CONTEXT_BYTES + self._workspace(GPU_CHUNKS[-1]), 0
        while layers < len(sizes) - 1 and used + sizes[layers] <= vram_bytes:
            used, layers = used + sizes[layers], layers + 1
        if not layers:
            raise ResourceError(
                f"With a context of {self.cramped} tokens, one layer of this model needs "
                f"{show_memory(used + sizes[0])} of VRAM, and {show_memory(max(vram_bytes, 0))} "
                "may be used. Raise --vram, shorten --context, close other programs or use "
                "--device cpu."
            )
        plan = self._blank(self.cramped, GPU_CHUNKS[-1])
        plan = dataclasses.replace(plan, gpu_layers=layers, vram_bytes=used)
        rest = self.footprint.outer_bytes + sum(sizes[layers:]) + self._workspace(plan.chunk)
        return self._with_ram(plan, _CUDA_PROCESS_BYTES + rest + sum(self.mtp))

    def _with_experts(self, plan: Plan, room: int, ram_room: int) -> Plan:
        footprint, forced = self.footprint, self.request.experts_in_vram
        if not footprint.experts or (room >= self.all_experts and forced in (None, 1)):
            return dataclasses.replace(plan, resident_experts=footprint.experts)
        places, layers = room // footprint.one_expert_bytes, footprint.moe_layers
        ring = max(
            2, min(_RING_BYTES // footprint.one_expert_bytes, places // 3, footprint.experts)
        )
        ring -= ring % 2
        # When RAM is short, some experts live in VRAM alone, so that the two add up.
        resident = max(0, footprint.experts - ram_room // footprint.expert_bytes(1))
        slots = places - ring - resident * layers
        if slots < 0 or resident >= footprint.experts or not footprint.suits_triton:
            return dataclasses.replace(
                plan, resident_experts=min(places // layers, footprint.experts)
            )
        lookup = footprint.lookup_bytes
        moves = lookup > 0 and self.all_experts + lookup <= min(ram_room, self.pin_bytes)
        slots += moves * lookup // footprint.one_expert_bytes
        share = 1 if forced is None else forced
        slots = max(0, min(slots, round((share * footprint.experts - resident) * layers)))
        return dataclasses.replace(
            plan,
            resident_experts=resident,
            expert_slots=slots,
            ring_slots=ring,
            lends_pages=forced is None,
            embedding_in_ram=moves,
        )

    def _with_ram(self, plan: Plan, fixed_bytes: int) -> Plan:
        """The experts that are not resident take what RAM is left, and the rest stay on disk."""
        footprint = self.footprint
        count = footprint.experts - plan.resident_experts
        if count and fixed_bytes + footprint.expert_bytes(count) > self.ram_bytes:
            fixed_bytes += 2 * DISK_SLOTS * footprint.one_expert_bytes
            count = max(0, (self.ram_bytes - fixed_bytes) // footprint.expert_bytes(1))
        if fixed_bytes > self.ram_bytes:
            raise ResourceError(
                f"With a context of {plan.context} tokens this model needs at least "
                f"{show_memory(fixed_bytes)} of RAM, and {show_memory(max(self.ram_bytes, 0))} may "
                "be used. Raise --ram, shorten --context, close other programs or choose a smaller "
                "model (localmla list)."
            )
        used = fixed_bytes + footprint.expert_bytes(count)
        return dataclasses.replace(plan, ram_experts=count, ram_bytes=used)

    def _blank(self, context: int, chunk: int) -> Plan:
        return dataclasses.replace(self.request.blank_plan(context, chunk), uses_mtp=self.uses_mtp)

    def _cache(self, context: int, chunk: int) -> int:
        """With the rope tables."""
        layout = self._blank(context, chunk).cache_layout(self.architecture)
        return layout.nbytes(self.request.cache_type) + rope_bytes(self.architecture, context)

    def _chunk_bytes(self, chunk: int) -> int:
        """With the pages that window layers hold for its tokens."""
        longest = self.contexts[0]
        windows = self._cache(longest, chunk) - self._cache(longest, GPU_CHUNKS[-1])
        return self._workspace(chunk) + windows

    def _workspace(self, chunk: int) -> int:
        return workspace_bytes(self.architecture, chunk, self._blank(0, chunk).sampled_rows)


def _contexts(longest: int, wanted: int | None) -> list[int]:
    """The contexts to try, longest first."""
    if wanted is None:
        powers = (1 << power for power in reversed(range(longest.bit_length())))
        return [longest, *(size for size in powers if _SHORTEST_CONTEXT <= size < longest)]
    if wanted > longest:
        raise InputError(
            f"A context of {wanted} tokens is more than this model's {longest}. "
            "Choose a shorter one."
        )
    return [wanted]
