"""How much goes where: a pure function from sizes to a placement."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.formats import Format, Layout
from localmla.checkpoint.inventory import Entry, Inventory
from localmla.errors import InputError, ResourceError
from localmla.sizes import MIB, ceil_div, show_memory

CacheType = Literal["float32", "bfloat16", "fp8"]

PAGE_TOKENS = 64
DEFAULT_CONTEXT = 32768
USABLE_CONTEXT = 8192
SHORTEST_DEFAULT_CONTEXT = 2048
CPU_CHUNK = 512
GPU_CHUNKS = (4096, 2048, 1024, 512, 256)
KEY_BLOCK_BYTES = 96 * MIB  # of expanded keys and values, which a prompt attends to at a time
LOGIT_ROWS = 64  # the most that are computed at a time
CUDA_CONTEXT_BYTES = 768 * MIB


@dataclass(frozen=True)
class Footprint:
    """A model's weights in memory."""

    architecture: Architecture
    dense_bytes: int
    expert_bytes: int  # all routed experts
    lookup_bytes: int  # of the dense bytes, an embedding of which a token reads one row

    @classmethod
    def of(cls, architecture: Architecture, format_of: Callable[[Entry], Format]) -> "Footprint":
        def size(entry: Entry) -> int:
            if entry.role == "vector":
                return 4 * entry.shape[0]
            return Layout(entry.shape[0], entry.shape[1], format_of(entry)).nbytes

        inventory = Inventory(architecture)
        sizes = [(entry.role, size(entry)) for entry in inventory]
        return cls(
            architecture,
            dense_bytes=sum(nbytes for role, nbytes in sizes if role != "expert"),
            expert_bytes=sum(nbytes for role, nbytes in sizes if role == "expert"),
            lookup_bytes=0 if architecture.tied_head else size(inventory.embedding),
        )

    @property
    def weight_bytes(self) -> int:
        return self.dense_bytes + self.expert_bytes

    def spilled_bytes(self, resident_experts: int) -> int:
        experts = self.architecture.mixture.experts if self.architecture.mixture else 1
        return self.expert_bytes * (experts - resident_experts) // experts

    def step_bytes(self, tokens: int) -> float:
        """The weights that a step of so many tokens must read, if they are routed evenly."""
        mixture = self.architecture.mixture
        touched = 1 - (1 - mixture.top_k / mixture.experts) ** tokens if mixture else 0
        return self.dense_bytes - self.lookup_bytes + touched * self.expert_bytes


@dataclass(frozen=True)
class Plan:
    context: int
    lanes: int  # sequences that can run at once
    chunk: int  # tokens in a step
    cache_type: CacheType
    resident_experts: int  # in each sparse layer, on the main device; the others are in RAM
    device_bytes: int  # weights, cache and working space on the main device

    @property
    def pages_per_lane(self) -> int:
        return ceil_div(self.context, PAGE_TOKENS)

    @property
    def pages(self) -> int:
        return self.lanes * self.pages_per_lane


def cache_bytes_per_token(architecture: Architecture, cache_type: CacheType) -> int:
    spec = architecture.attention
    width = sum(spec.cache_parts)
    row_bytes = {"float32": 4 * width, "bfloat16": 2 * width, "fp8": width + 8}[cache_type]
    return architecture.layers * spec.cache_heads * row_bytes


def plan_for_cpu(
    footprint: Footprint, ram_bytes: int, context: int | None, lanes: int, cache_type: CacheType
) -> Plan:
    """The cache takes RAM only as it fills, so only the weights must fit from the start."""
    architecture = footprint.architecture
    context = _contexts(architecture, context)[0]
    check_ram(footprint.weight_bytes, ram_bytes)
    cache_bytes = lanes * context * cache_bytes_per_token(architecture, cache_type)
    experts = architecture.mixture.experts if architecture.mixture else 0
    return Plan(
        context, lanes, CPU_CHUNK, cache_type, experts, footprint.weight_bytes + cache_bytes
    )


def plan_for_gpu(
    footprint: Footprint, vram_bytes: int, context: int | None, lanes: int, cache_type: CacheType
) -> Plan:
    """`vram_bytes` is for the whole process. What the rest leaves of it goes to experts."""
    architecture = footprint.architecture
    experts = architecture.mixture.experts if footprint.expert_bytes and architecture.mixture else 0
    token_bytes = lanes * cache_bytes_per_token(architecture, cache_type)
    room = vram_bytes - CUDA_CONTEXT_BYTES - footprint.dense_bytes
    token_bytes += 4 * architecture.attention.rope.width  # the table of rotations

    def need(context: int, chunk: int) -> int:
        return (context + PAGE_TOKENS) * token_bytes + _workspace_bytes(architecture, chunk, lanes)

    # Holding every expert is worth a shorter context. Failing that, experts get half the room.
    contexts = _contexts(architecture, context)
    sizes = [(context, chunk) for context in contexts for chunk in GPU_CHUNKS]
    usable = [size for size in sizes if size[0] >= min(contexts[0], USABLE_CONTEXT)]
    whole = (size for size in usable if need(*size) <= room - footprint.expert_bytes)
    spilling = (size for size in sizes if need(*size) <= (room // 2 if experts else room))
    context, chunk = next(itertools.chain(whole, spilling), sizes[-1])
    room -= need(context, chunk)
    if room < 0:
        raise ResourceError(
            f"With a context of {context} tokens this model needs {show_memory(vram_bytes - room)} "
            f"of VRAM, besides its experts, and may use {show_memory(max(vram_bytes, 0))}. "
            "Raise --vram, shorten --context, close other programs or use --device cpu."
        )
    resident = min(experts, room * experts // footprint.expert_bytes) if experts else 0
    expert_bytes = footprint.expert_bytes - footprint.spilled_bytes(resident)
    return Plan(context, lanes, chunk, cache_type, resident, vram_bytes - room + expert_bytes)


def check_ram(needed_bytes: int, ram_bytes: int) -> None:
    if needed_bytes > ram_bytes:
        raise ResourceError(
            f"This model needs {show_memory(needed_bytes)} of RAM, and {show_memory(ram_bytes)} "
            "is available. Close other programs or choose a smaller model (localmla list)."
        )


def _contexts(architecture: Architecture, wanted: int | None) -> list[int]:
    """The contexts to try, longest first."""
    if wanted is None:
        contexts = [min(architecture.max_context, DEFAULT_CONTEXT)]
        while contexts[-1] >= 2 * SHORTEST_DEFAULT_CONTEXT:
            contexts.append(contexts[-1] // 2)
        return contexts
    if wanted > architecture.max_context:
        raise InputError(
            f"A context of {wanted} tokens is more than this model's {architecture.max_context}. "
            "Choose a shorter one."
        )
    return [wanted]


def _workspace_bytes(architecture: Architecture, chunk: int, lanes: int) -> int:
    """An upper bound on a GPU step's temporary tensors."""
    spec, mixture, hidden = architecture.attention, architecture.mixture, architecture.hidden
    attention = 6 * spec.heads * (spec.query_width + spec.value_width)
    attention += 4 * spec.cache_heads * sum(spec.cache_parts)
    mlp = 2 * architecture.dense_width
    if mixture:
        mlp = max(mlp, 2 * mixture.top_k * (mixture.width + hidden) + 2 * mixture.shared_width)
    # Freed blocks of one half of a layer do not always fit the tensors of the other.
    logits = (32 * lanes + 8 * LOGIT_ROWS) * architecture.vocabulary
    per_token = attention + mlp + 12 * hidden
    return chunk * per_token + 2 * KEY_BLOCK_BYTES + logits + 64 * MIB
