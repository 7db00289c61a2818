"""llama.cpp's cache. Today `-hf` fills the hub's cache, or one like it in LLAMA_CACHE.

Earlier releases wrote `ORG_NAME_FILE.gguf` beside `manifest=ORG=NAME=TAG.json`, and `--model-url`
still writes a lone file.
"""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

from localmla.store.apps import hub_cache
from localmla.store.apps.held import App, Held, held_ggufs
from localmla.store.apps.reading import files_below, folder_in, user_cache
from localmla.store.gguf_tags import tagged_models

APP = App("llama.cpp", "llama.cpp")
_MANIFEST = re.compile(r"manifest=([^=]+)=([^=]+)=[^=]+\.json")


def models() -> Iterator[Held]:
    cache = folder_in("LLAMA_CACHE") or user_cache() / "llama.cpp"
    yield from hub_cache.models_in(cache, APP)
    files = files_below(cache, depth=1)
    repositories = {match.groups() for name in files if (match := _MANIFEST.fullmatch(name))}
    # The longest first, since one repository's name may start with another's.
    for owner, name in sorted(repositories, key=lambda pair: (-len("".join(pair)), pair)):
        lead = f"{owner}_{name}_"
        own = {file: files.pop(file) for file in list(files) if file.startswith(lead)}
        for _, held in held_ggufs(APP, f"{owner}/{name}", own, ""):
            names = tuple(each.replace(f"/{lead}", "/") for each in held.names)
            yield dataclasses.replace(held, names=names, removal=_removal(held.parts))
    for model in tagged_models(files):
        parts = tuple(cache / part for part in model.parts)
        yield Held(APP, model.parts, parts[0], _removal(parts), parts=parts)


def _removal(parts: tuple[Path, ...]) -> str:
    return f"Delete {parts[0]}{' and its other parts' * (len(parts) > 1)} yourself."
