"""Refuses a model that would be another one in a GGUF file, or that llama.cpp would not load."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.families import FAMILIES
from localmla.checkpoint.gguf.config import gguf_config
from localmla.checkpoint.gguf.header import Header
from localmla.checkpoint.gguf.places import as_stored
from localmla.checkpoint.gguf.rope import FIXED, LONG, Factors, llama3_factors
from localmla.checkpoint.mixers.delta import GatedDelta
from localmla.checkpoint.rope import Linear, Llama3, LongRope, Proportional, Rope
from localmla.errors import ModelError
from localmla.quant.export.gguf.target import Target

# The architectures for which llama.cpp loads each of these tensors.
_TAKERS = {
    FIXED: ("gemma4", "granitemoe", "llama"),
    LONG: ("granitemoe", "llama", "minicpm3"),
    "attn_output.bias": ("gpt-oss", "llama"),
}
_LITE_LAYERS = (26, 27)  # to llama.cpp, a DeepSeek of so many has no queries of low rank


def check_fidelity(target: Target, header: Header, factors: Factors) -> None:
    """`header` is the new file's. It is read back as any other."""
    model = target.architecture
    for what in _beyond_llama_cpp(target, header):
        raise target.lacks(what)
    try:
        read = as_stored(parse_architecture(gguf_config(header, factors)), header)
    except ModelError as error:
        raise target.lacks(f"its settings ({error})") from None
    # No file has these, and they change next to nothing. See docs/gguf.md.
    unsaid = {"family", "latent_eps", "shards"}
    unsaid |= {"embedding_scale"} if FAMILIES[model.family].scales_embedding else set()
    for where, ours, theirs in _differences(model, read, "", unsaid):
        raise target.lacks(f"{where} = {ours!s:.60}, which would become {theirs!s:.60}")


def _beyond_llama_cpp(target: Target, header: Header) -> Iterator[str]:
    """What localmla would read from the file, but llama.cpp would refuse or compute otherwise."""
    layers, has_low_rank = target.architecture.layers, "blk.0.attn_q_a.weight" in header.tensors
    for tensor, takers in _TAKERS.items():
        if target.name not in takers and any(name.endswith(tensor) for name in header.tensors):
            yield f"the tensor {tensor}"
    for mixer in (layer.mixer for layer in layers):
        if isinstance(mixer, GatedDelta) and mixer.key_width != mixer.value_width:
            yield "linear attention whose keys and values differ in width"
    if target.name == "minicpm3" and not has_low_rank:
        yield "queries of full rank"
    if target.name in ("deepseek2", "deepseek32", "glm-dsa"):
        if has_low_rank and len(layers) in _LITE_LAYERS and target.name == "deepseek2":
            yield f"queries of low rank in a model of {len(layers)} layers"
        if not all(layer.mlp.dense_width for layer in layers):
            yield "routed experts without shared ones"
        if not math.isclose(target.attention.ropes[0].gain, 1):  # it would scale all of a score
            yield "a gain on the rotated channels alone"


def _differences(
    ours: Any, theirs: Any, where: str, unsaid: set[str]
) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(ours, Rope) and isinstance(theirs, Rope):
        ours, theirs = _simplest(ours), _simplest(theirs)
    if dataclasses.is_dataclass(ours) and type(ours) is type(theirs):
        for name in (field.name for field in dataclasses.fields(ours) if field.name not in unsaid):
            inner = f"{where}.{name}".lstrip(".")
            yield from _differences(getattr(ours, name), getattr(theirs, name), inner, unsaid)
    elif isinstance(ours, tuple) and isinstance(theirs, tuple) and len(ours) == len(theirs):
        for number, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            yield from _differences(one, other, f"{where}[{number}]", unsaid)
    elif isinstance(ours, float | int) and isinstance(theirs, float):
        if not math.isclose(ours, theirs, rel_tol=1e-5):  # the file's are float32
            yield where, ours, theirs
    elif ours != theirs:
        yield where, ours, theirs


def _simplest(rope: Rope) -> Rope:
    """One spelling for the ropes that give the same angles."""
    scaling, pairs = rope.scaling, rope.width // 2
    if isinstance(scaling, Llama3):
        factors = tuple(llama3_factors(scaling, rope.theta, pairs))
        scaling = LongRope(factors, factors, 0)
    elif isinstance(scaling, LongRope) and scaling.short_factors == scaling.long_factors:
        scaling = dataclasses.replace(scaling, original_context=0)
    elif scaling in (Linear(1.0), Proportional(pairs)):
        scaling = None
    return dataclasses.replace(rope, scaling=scaling)
