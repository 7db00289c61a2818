"""What a MODEL argument means."""

import os
import re
from pathlib import Path

from localmla.errors import InputError, ModelError
from localmla.files import expanded
from localmla.spelling import suggestion
from localmla.store.catalogue import REPOSITORY, SHORT_NAME, listing_named
from localmla.store.home import LOCAL, SCHEME_NAME, Slot, known_names

_GGUF_ON_HUB = re.compile(r"([^/]+/[^/]+)/(.{1,200}\.gguf)", re.IGNORECASE)
_HUB_ADDRESS = re.compile(r"^(https?://)?(huggingface|hf)\.co/([^/]+/[^/]+?)(/|/tree/main)?$")


def resolve(model: str | os.PathLike[str]) -> Path | Slot:
    """A folder or GGUF file, or a model's slot. A known name wins, unless `./` leads it."""
    found = _resolve(model)
    if isinstance(found, Slot) and found.file:  # what is installed there may be another file's
        raise ModelError(
            f"{model} is a GGUF file. `localmla pull {model} --base MODEL` installs it, and "
            "`localmla list` then has its name."
        )
    return found


def resolve_source(model: str | os.PathLike[str]) -> Path | Slot:
    """Also a GGUF file on the hub. A folder is not hidden by the name of its own result."""
    found = _resolve(model)
    hidden = isinstance(found, Slot) and "/" not in found.repository and Path(model).is_dir()
    return Path(model) if hidden else found


def _resolve(model: str | os.PathLike[str]) -> Path | Slot:
    if not isinstance(model, str | os.PathLike) or "\0" in str(model):
        raise InputError(f"{model!r} is no model. Give a name, an org/name or a folder.")
    text = _HUB_ADDRESS.sub(r"\3", os.fspath(model).strip())
    slot = _parse(text) if isinstance(model, str) else None
    if slot and "/" not in text and (slot.on_hub or slot.root.is_dir()):
        return slot
    path = expanded(model)
    if text and os.path.isdir(path):  # noqa: PTH112  pathlib's raises on a name that is too long
        return path
    if os.path.isfile(path):  # noqa: PTH113
        if path.suffix.lower() == ".gguf":
            return path
        raise ModelError(f"{path} is a file. Name the model's folder, which holds config.json.")
    if slot and "/" in slot.repository:
        return slot
    hint = _suggestion_for(text).strip() or "See `localmla list`."
    raise ModelError(f"{text[:200]!r} is no catalogue name, hub org/name or folder. {hint}")


def _suggestion_for(text: str) -> str:
    """What follows a colon may be a scheme, or a size as in Ollama's `qwen3:30b`."""
    names, joined = known_names(), text.replace(":", "-").lower()
    continuations = [name for name in names if ":" in text and name.startswith(joined)]
    return (
        suggestion(joined, continuations, least_likeness=0)
        or suggestion(text.partition(":")[0], names)
        or suggestion(joined, names)
    )


def parse_name(name: str) -> Slot:
    """What `--name` gives."""
    slot = _parse(name.strip())
    if slot is None or slot.file or (slot.scheme and slot.in_scheme(slot.scheme) != slot):
        raise InputError(
            f"{name[:200]!r} cannot be a model's name. Use letters, digits, dots and single "
            "hyphens, as in my-model or my-model:small."
        )
    return slot


def local_name(path: Path) -> Slot:
    name = path.resolve().name if path.is_dir() else re.sub(r"-\d{5}-of-\d{5}$", "", path.stem)
    words = "-".join(re.findall(r"\w+(?:\.\w+)*", name, re.ASCII))
    return Slot(LOCAL + (words[:96] or "model"))


def _parse(text: str) -> Slot | None:
    name, colon, after = text.partition(":")
    if colon and not SCHEME_NAME.fullmatch(after.lower()):
        return None
    scheme, file = after.lower() or None, None
    if listing := listing_named(name):
        return Slot(listing.repository, scheme)
    if match := _GGUF_ON_HUB.fullmatch(name):
        name, file = match.groups()
        if scheme:
            raise InputError(f"A GGUF file takes no :{scheme}. Write --scheme {scheme}.")
    if REPOSITORY.fullmatch(name):
        return Slot(name, scheme, file)
    return Slot(name.lower(), scheme) if SHORT_NAME.fullmatch(name) else None
