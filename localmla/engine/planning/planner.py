"""Decides how much of a model goes where: a pure function from sizes to a `Plan`."""

import contextlib
import dataclasses
from dataclasses import dataclass

from localmla.checkpoint.cache_specs import CacheType
from localmla.engine.options import Options
from localmla.engine.planning.budget import Budget
from localmla.engine.planning.footprint import (
    Footprint,
    MtpBytes,
    graph_bytes,
    rope_bytes,
    workspace_bytes,
)
from localmla.engine.planning.plan import GRAPH_TOKENS, SPARE_SLOTS, Mode, Plan
from localmla.errors import InputError, ResourceError
from localmla.platform.disk import READ_BYTES, READERS
from localmla.sizes import MIB, show_memory, show_need

CPU_CHUNK = 512
GPU_CHUNKS = (4096, 2048, 1024, 512, 256)  # the largest whose working space fits is taken
CUDA_CONTEXT_BYTES = 768 * MIB
_PROCESS_BYTES, _CUDA_PROCESS_BYTES = 400 * MIB, 1792 * MIB  # of RAM, for Python and its libraries
_RING_BYTES, _LEAST_RING_BYTES = 256 * MIB, 64 * MIB
# The bus fills the ring while the GPU attends, which in a large model takes longer. Where pinned
# RAM holds all experts, the ring may take the VRAM of 1/100 of them.
_SHARE_FOR_THE_RING, _MOST_RING_BYTES = 100, 1024 * MIB
_LEAST_STAGING_BYTES = 16 * MIB
_SHORT_CHUNK = 512  # up to here, a prompt that streams the experts is too slow to settle for
# Streaming a byte for a prompt's token, against reading one for a reply's. A turn of an agent has
# a dozen times as many tokens in its prompt, and a desktop's PCIe has a third of its RAM's speed.
_PROMPT_WEIGHT = 32
_SHORTEST_CONTEXT = 2048
_CRAMPED_CONTEXT = 8192  # the most for a model that does not fit
_FEWEST_SHARING = 2  # sequences, so that an agent's short request need not wait for its long one
_SHARE_FOR_SEQUENCES = 12  # the states and windows of all but one may take 1/12 of the memory
_ROOMY_CONTEXT = 32768  # a coding agent needs so much, and more than it needs spare snapshots
_ROOMY_INDEXED_CONTEXT = 65536  # with an indexer, so long a context is still quick
# A prompt streams the experts once for each chunk. To halve that time is worth the VRAM that would
# hold 1/16 of them.
_SHARE_FOR_A_CHUNK = 16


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
    roomy = _ROOMY_INDEXED_CONTEXT if footprint.architecture.has_indexer else _ROOMY_CONTEXT
    context = min(plan.context, roomy)
    in_ram = plan.ram_matrix_bytes(footprint)
    return plan.uses_gpu, -in_ram, -plan.experts_on_disk(footprint), context


def _plan(footprint: Footprint, budget: Budget, request: PlanRequest) -> Plan:
    """`auto` takes the MTP layer unless that shortens the context or slows down a plain step."""
    plan = _Planner(footprint, budget, request, request.speculate == "mtp").plan()
    if request.speculate == "auto" and footprint.mtp:
        with contextlib.suppress(ResourceError):
            with_mtp = _Planner(footprint, budget, request, True).plan()
            if _essentials(with_mtp) == _essentials(plan):
                return with_mtp
    return plan


def _essentials(plan: Plan) -> tuple[object, ...]:
    matrices = plan.ram_layers, plan.head_in_ram
    return plan.context, plan.mode, *matrices, plan.resident_experts, plan.ram_experts


class _Planner:
    def __init__(
        self, footprint: Footprint, budget: Budget, request: PlanRequest, uses_mtp: bool
    ) -> None:
        self.vram_bytes, self.uses_mtp = budget.vram_bytes, uses_mtp
        self.mtp = (uses_mtp and footprint.mtp) or MtpBytes()
        self.footprint, self.ram_bytes, self.request = footprint, budget.ram_bytes, request
        self.architecture, self.pin_bytes = footprint.architecture, budget.pin_bytes
        self.all_experts = footprint.expert_bytes(footprint.experts)
        # Of RAM, which it takes to read any expert from disk.
        self.reading_bytes = SPARE_SLOTS * footprint.one_expert_bytes + READERS * READ_BYTES
        self.contexts = _contexts(self.architecture.max_context, request.context)
        self.cramped = next((c for c in self.contexts if c <= _CRAMPED_CONTEXT), self.contexts[-1])
        expert_bytes = footprint.one_expert_bytes or 1
        least_ring = max(2, min(_LEAST_RING_BYTES // expert_bytes, footprint.experts))
        self.least_ring = least_ring * (footprint.experts > 0 and footprint.suits_triton)

    def plan(self) -> Plan:
        if self.vram_bytes is None:
            return self.on_cpu()
        if plan := self.roomy(self.vram_bytes) or self.tight(self.vram_bytes):
            return plan
        least = CUDA_CONTEXT_BYTES + self._workspace(GPU_CHUNKS[-1], self.contexts[0])
        if self.vram_bytes < least:
            raise ResourceError(
                f"With a context of {self.cramped} tokens, any use of the GPU needs "
                f"{show_need(least)} of VRAM, and {show_memory(max(self.vram_bytes, 0))} may be "
                "used. Raise --vram, shorten --context, close other programs or use --device cpu."
            )
        return self.on_cpu()

    def on_cpu(self) -> Plan:
        fixed = _PROCESS_BYTES + self.footprint.dense_bytes + sum(self.mtp)
        fixed += self._workspace(CPU_CHUNK, self.architecture.max_context)
        room = self.ram_bytes - fixed - self.all_experts
        context = next(
            (c for c in self.contexts if self._cache(c, CPU_CHUNK) <= room), self.cramped
        )
        plan = self._with_ram(
            self._blank(context, CPU_CHUNK), fixed + self._cache(context, CPU_CHUNK)
        )
        if plan.reads_disk(self.footprint):
            return plan
        return dataclasses.replace(plan, resident_experts=plan.ram_experts, ram_experts=0)

    def roomy(self, vram_bytes: int) -> Plan | None:
        """With every weight besides the experts in VRAM. None if that leaves too little."""
        footprint, longest = self.footprint, self.contexts[0]
        room = vram_bytes - CUDA_CONTEXT_BYTES - footprint.dense_bytes - self.mtp.dense
        most = max(room // 3, min(room // 2, self.all_experts // _SHARE_FOR_A_CHUNK))
        most = min(most, room - self._cache(self.contexts[-1], GPU_CHUNKS[0]))
        chunk = next((c for c in GPU_CHUNKS if self._chunk_bytes(c) <= most), GPU_CHUNKS[-1])
        room -= self._workspace(chunk, longest)
        fitting = (c for c in self.contexts if self._cache(c, chunk) <= room - self._pool(c, room))
        context = next(fitting, self.contexts[-1])
        room -= self._cache(context, chunk)
        least_ring_bytes = self.least_ring * footprint.one_expert_bytes
        if room < self.all_experts and (chunk <= _SHORT_CHUNK or room < least_ring_bytes):
            return None
        return self._filled(self._blank(context, chunk), vram_bytes, room)

    def _pool(self, context: int, room: int) -> float:
        """Of the `room`, what the context must leave: enough for the experts that two tokens pick.

        With an indexer, a roomy context is worth more. It leaves only one token's, and counts on
        the VRAM that the embedding frees if it moves to RAM.
        """
        footprint = self.footprint
        tokens, freed = 2, 0
        if self.architecture.has_indexer and context <= _ROOMY_INDEXED_CONTEXT:
            in_ram = _CUDA_PROCESS_BYTES + self.mtp.experts
            moves = room < self.all_experts and self._pins_lookup(in_ram)
            tokens, freed = 1, footprint.lookup_bytes * moves
        picked = max(0, tokens * footprint.routed_bytes(1) - freed)
        return min(self.all_experts, picked + _RING_BYTES, room // 2)

    def tight(self, vram_bytes: int) -> Plan | None:
        """Matrices move to RAM as far as they must. None if the rest does not fit even so."""

        def cost(fit: tuple[Plan, int]) -> float:
            moved = fit[0].ram_matrix_bytes(self.footprint)
            return moved + _PROMPT_WEIGHT * (moved + self.all_experts) / fit[0].chunk

        best = []
        for context in (c for c in self.contexts if c <= self.cramped):
            chunks = [c for c in GPU_CHUNKS if c <= context * self.request.max_sequences]
            blanks = (self._blank(context, chunk) for chunk in chunks or GPU_CHUNKS[-1:])
            if fits := [fit for blank in blanks if (fit := self._squeezed(blank, vram_bytes))]:
                best.append(min(fits, key=cost))
        if not best:
            return None
        # The longest context that moves nothing, or else whose length costs little of the VRAM.
        caches = [self._cache(plan.context, GPU_CHUNKS[-1]) for plan, _ in best]
        most = caches[-1] + (vram_bytes - CUDA_CONTEXT_BYTES) // 3
        whole = [fit for fit in best if not fit[0].has_ram_matrices]
        modest = [fit for fit, nbytes in zip(best, caches, strict=True) if nbytes <= most]
        plan, room = (whole or modest)[0]
        return self._filled(plan, vram_bytes, room)

    def _squeezed(self, plan: Plan, vram_bytes: int) -> tuple[Plan, int] | None:
        """With the fewest matrices in RAM that leave room for a ring, and the VRAM that is left."""
        footprint = self.footprint
        lookup = footprint.lookup_bytes * (footprint.lookup_bytes <= self.pin_bytes)
        moves_lookup = lookup > 0 and footprint.suits_triton
        room = vram_bytes - CUDA_CONTEXT_BYTES - footprint.dense_bytes - self.mtp.dense
        room += lookup * moves_lookup
        room -= self._workspace(plan.chunk, plan.context) + self._cache(plan.context, plan.chunk)
        lacking = self.least_ring * footprint.one_expert_bytes - room
        # The head goes first, unless that moves too much: it is a single hand-off to the CPU.
        head = footprint.movable_head_bytes * (lacking >= footprint.movable_head_bytes)
        layers, moved, staging = 0, head, _LEAST_STAGING_BYTES * (lacking > 0)
        while moved - staging < lacking:
            if (layers := layers + 1) > len(footprint.movable):
                return None
            layer = footprint.movable[-layers]
            moved, staging = moved + layer.nbytes, max(staging, layer.largest_bytes)
        plan = dataclasses.replace(
            plan,
            ram_layers=layers,
            head_in_ram=head > 0,
            staging_bytes=staging,
            embedding_in_ram=moves_lookup,
        )
        return plan, room + moved - staging

    def _filled(self, plan: Plan, vram_bytes: int, room: int) -> Plan:
        """Experts take the `room` that is left in VRAM, and then RAM."""
        footprint = self.footprint
        mtp_in_ram = self.mtp.experts * (room < self.all_experts + self.mtp.experts)
        room -= self.mtp.experts - mtp_in_ram
        in_ram = _CUDA_PROCESS_BYTES + mtp_in_ram + plan.ram_matrix_bytes(footprint)
        lookup = footprint.lookup_bytes
        in_ram += lookup * plan.embedding_in_ram
        is_forced = self.request.experts_in_vram not in (None, 1)
        if footprint.suits_triton and not (is_forced or plan.has_ram_matrices):
            plan = dataclasses.replace(plan, graph_tokens=self._graph_tokens(plan, room))
            room -= graph_bytes(self.architecture, plan.graph_tokens)
        if not footprint.experts or (room >= self.all_experts and not is_forced):
            mode: Mode = "resident" if footprint.suits_triton else "torch"
            plan = dataclasses.replace(plan, mode=mode, resident_experts=footprint.experts)
        elif not footprint.suits_triton:
            resident = min(room // footprint.expert_bytes(1), footprint.experts)
            plan = dataclasses.replace(plan, mode="torch", resident_experts=resident)
        else:
            if self._pins_lookup(in_ram) and not plan.embedding_in_ram:
                plan = dataclasses.replace(plan, embedding_in_ram=True)
                room, in_ram = room + lookup, in_ram + lookup
            plan = self._with_cache(plan, room, self.ram_bytes - in_ram)
        copies = (plan.expert_slots + plan.ring_slots) * footprint.one_expert_bytes
        used = vram_bytes - room + footprint.expert_bytes(plan.resident_experts) + copies
        plan = dataclasses.replace(plan, vram_bytes=used, offloads_mtp=mtp_in_ram > 0)
        return self._with_ram(plan, in_ram)

    def _pins_lookup(self, in_ram: int) -> bool:
        """Whether the embedding can lie in pinned RAM beside all experts, and `in_ram` bytes."""
        lookup = self.footprint.lookup_bytes * self.footprint.suits_triton
        return 0 < lookup <= min(self.ram_bytes - in_ram, self.pin_bytes) - self.all_experts

    def _graph_tokens(self, plan: Plan, room: int) -> int:
        """A prompt's graph needs every expert in VRAM, and gets only what that leaves."""
        spare = room - self.all_experts
        if spare < 0:  # pages that are not in use may hold the others
            spare = min(room, spare + self._cache(plan.context, plan.chunk)) - 2 * _RING_BYTES
        sizes = (size for size in GRAPH_TOKENS if size <= plan.chunk)
        return max((n for n in sizes if graph_bytes(self.architecture, n) <= spare), default=0)

    def _with_cache(self, plan: Plan, room: int, ram_room: int) -> Plan:
        footprint, forced = self.footprint, self.request.experts_in_vram
        places, layers = room // footprint.one_expert_bytes, footprint.moe_layers
        ring_bytes = _RING_BYTES
        if self.all_experts <= min(ram_room, self.pin_bytes):
            larger = min(self.all_experts // _SHARE_FOR_THE_RING, _MOST_RING_BYTES, room // 4)
            ring_bytes = max(ring_bytes, larger)
        ring = min(ring_bytes // footprint.one_expert_bytes, places // 3, footprint.experts)
        ring = max(ring, self.least_ring) // 2 * 2
        # When RAM is short, some experts live in VRAM alone, so that the two add up. If they do
        # not, both are caches of the disk.
        resident = max(0, footprint.experts - ram_room // footprint.expert_bytes(1))
        share = 1 if forced is None else forced
        plan = dataclasses.replace(plan, mode="cached", ring_slots=ring)
        if resident * layers > places - ring or resident >= footprint.experts:
            # Experts reach VRAM's slots through RAM's. With none of those, VRAM keeps the first.
            if ram_room - self.reading_bytes < footprint.expert_bytes(1):
                most = min(round(share * footprint.experts), footprint.experts - 1)
                resident = max(0, min((places - ring) // layers, most))
                return dataclasses.replace(plan, resident_experts=resident)
            resident = 0
        wanted = round((share * footprint.experts - resident) * layers)
        return dataclasses.replace(
            plan,
            resident_experts=resident,
            expert_slots=max(0, min(places - ring - resident * layers, wanted)),
            lends_pages=forced is None,
        )

    def _with_ram(self, plan: Plan, fixed_bytes: int) -> Plan:
        """The experts that are not resident take what RAM is left, and the rest stay on disk."""
        footprint = self.footprint
        count = footprint.experts - plan.resident_experts
        if count and fixed_bytes + footprint.expert_bytes(count) > self.ram_bytes:
            fixed_bytes += self.reading_bytes
            count = max(0, (self.ram_bytes - fixed_bytes) // footprint.expert_bytes(1))
        if fixed_bytes > self.ram_bytes:
            raise ResourceError(
                f"With a context of {plan.context} tokens this model needs at least "
                f"{show_need(fixed_bytes)} of RAM, and {show_memory(max(self.ram_bytes, 0))} may "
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
        return self._workspace(chunk, longest) + windows

    def _workspace(self, chunk: int, context: int) -> int:
        sampled_rows = self._blank(context, chunk).sampled_rows
        return workspace_bytes(self.architecture, chunk, sampled_rows, context)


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
