"""A quantized model's formats, in words."""

import re

from localmla.checkpoint.manifest import Manifest
from localmla.formats.format import WHOLE_ROW, Format

# The first that fits a matrix's name says what kind it is.
_KINDS = {
    "Routed experts": r"\.experts\.",
    "Shared experts": r"\.shared_experts?\.",
    "Attention": r"\.(self_)?attn\.|\.mixer\.[qkvo]_proj$|\.eh_proj$",
    "Linear attention": r"\.linear_attn\.",
    "Mamba-2": r"\.mixer\.(in|out)_proj$",
    "Latent projections": r"_latent_proj$",
    "Mixing of streams": r"hyper_connection",
    "N-gram table": r"\.ngram_embedding\.",
    "N-gram projections": r"\.ple\.",
    "Embedding": r"\.(embed_tokens|embeddings)$",
    "Head": r"head$",
    "Routers": r"[._]gate$|\.router\b",
    "Dense MLPs": r"",
}
_MTP = "MTP layer"


def describe(format: Format) -> str:
    if format.block or format.has_trellis or not format.quantized:
        return format.element
    span = f"in groups of {format.group}"
    if format.band > 1:
        span = f"in {format.band} x {format.group} blocks"
    elif format.group == WHOLE_ROW:
        span = "per channel"
    extras = ["zero points"] * format.zeros + ["a column order"] * format.ordered
    return f"{format.element} {span}" + (f" with {' and '.join(extras)}" if extras else "")


def formats_by_kind(manifest: Manifest) -> dict[str, str]:
    found: dict[str, set[str]] = {}
    for name, format in manifest.formats.items():
        kinds = (kind for kind, pattern in _KINDS.items() if re.search(pattern, name))
        kind = _MTP if name.startswith("mtp.") else next(kinds)
        found.setdefault(kind, set()).add(describe(format))
    return {kind: "; ".join(sorted(found[kind])) for kind in (*_KINDS, _MTP) if kind in found}
