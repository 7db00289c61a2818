"""Ollama's models: `manifests/HOST/NAMESPACE/MODEL/TAG` lists layers, which lie in `blobs`."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from localmla.files import expanded
from localmla.store.apps.held import App, Held, is_of_ggufs
from localmla.store.apps.modelfile import UnusableLayerError, read_presets
from localmla.store.apps.reading import (
    files_below,
    folder_in,
    list_in,
    size_of,
    small_json,
    small_text,
    text_in,
)
from localmla.store.gguf_tags import LATEST

APP = App("ollama", "Ollama")
SYSTEM = Path("/")
# Of the service: as the makers' script installs it, and as Arch, NixOS and the snap do.
_SERVICE_FOLDERS = (
    "usr/share/ollama/.ollama/models",
    "var/lib/ollama",
    "var/lib/ollama/models",
    "var/snap/ollama/common/models",
)
_UNIT = "etc/systemd/system/ollama.service"
_MOVED = re.compile(
    r'^\s*Environment=.*?(?:"OLLAMA_MODELS=(/[^"]*)|OLLAMA_MODELS="?(/[^"\s]*))', re.M
)
_MANIFEST = re.compile(r"(\w[\w.:-]*)/(\w[\w-]*)/(\w[\w.-]*)/(\w[\w.-]*)", re.ASCII)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER = "application/vnd.ollama.image."
_NEEDED = ("model", "system", "params", "messages")
_REGISTRY, _LIBRARY, _HUBS = "registry.ollama.ai", "library", ("hf.co", "huggingface.co")


def models() -> Iterator[Held]:
    for root in _folders():
        for name, path in files_below(root / "manifests", depth=4).items():
            if (match := _MANIFEST.fullmatch(name)) and (model := _model(root, path, match)):
                yield model


def _folders() -> list[Path]:
    if chosen := folder_in("OLLAMA_MODELS"):
        return [chosen]
    units = [SYSTEM / _UNIT, *files_below(SYSTEM / f"{_UNIT}.d", depth=1).values()]
    moved = ["".join(found) for unit in units for found in _MOVED.findall(small_text(unit) or "")]
    service = [*map(Path, moved[-1:]), *(SYSTEM / folder for folder in _SERVICE_FOLDERS)]
    return [expanded("~/.ollama/models"), *service]


def _model(root: Path, manifest: Path, name: re.Match[str]) -> Held | None:
    """None for a manifest that is damaged, or has no weights, as for a model in Ollama's cloud."""
    layers: dict[str, list[Path]] = {}
    is_whole = True
    for layer in list_in(small_json(manifest), "layers"):
        if not (digest := _DIGEST.fullmatch(text_in(layer, "digest"))):
            return None
        kind, blob = text_in(layer, "mediaType").removeprefix(_LAYER), _blob(root, digest)
        layers.setdefault(kind, []).append(blob)
        is_whole &= kind not in _NEEDED or _has_arrived(blob, layer)
    if not (weights := layers.pop("model", [])):
        if "tensor" not in layers:
            return None
        problem = "It is in Ollama's own tensor format, and not GGUF."
        return dataclasses.replace(_named(name, manifest), problem=problem)
    model = dataclasses.replace(_named(name, weights[0]), parts=tuple(weights))
    if not is_whole:
        problem = f"Its download is not whole. Run `ollama pull {model.name}`."
    elif len(weights) > 1:
        problem = "Its weights are in several layers, which localmla does not join."
    elif "adapter" in layers:
        problem = "It has a LoRA adapter, which localmla cannot apply to a GGUF file."
    else:
        try:
            presets, unused = read_presets(layers)
            return dataclasses.replace(model, presets=presets, unused=unused)
        except UnusableLayerError as error:
            problem = str(error)
    return dataclasses.replace(model, problem=problem)


def _blob(root: Path, digest: re.Match[str]) -> Path:
    return root / "blobs" / f"sha256-{digest[1]}"


def _has_arrived(blob: Path, layer: dict[str, Any]) -> bool:
    size = size_of(blob)
    return size is not None and layer.get("size", size) == size


def _named(name: re.Match[str], path: Path) -> Held:
    """Ollama leaves out its own registry and library, and takes a name with or without them."""
    host, namespace, model, tag = name.groups()
    stems = [f"{host}/{namespace}/{model}"]
    if host.lower() == _REGISTRY:
        stems = [model] * (namespace.lower() == _LIBRARY) + [f"{namespace}/{model}", *stems]
    names = tuple(f"{stem}:{tag}" for stem in stems)
    is_from_hub = host.lower() in _HUBS
    hub_name = f"{namespace}/{model}:{tag}" if is_from_hub else ""
    implies_tag = tag.lower() == LATEST and (not is_from_hub or is_of_ggufs(model))
    short_names = tuple(stems) if implies_tag else ()
    return Held(APP, names, path, f"Run `ollama rm {names[0]}`.", short_names, hub_name)
