"""The hub's cache, in which `models--ORG--NAME/snapshots/COMMIT` mirrors a repository."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path

from localmla.store.apps.held import App, Held, held_ggufs
from localmla.store.apps.reading import entries_of, files_below, folder_in, small_text, user_cache
from localmla.store.catalogue import REPOSITORY
from localmla.store.owned import SOURCE

APP = App("hub", "the hub cache")
_LEAD = "models--"
_MAX_REVISIONS = 16


def models() -> Iterator[Held]:
    return models_in(folder(), APP)


def folder() -> Path:
    """As huggingface_hub finds it, which is slow to import."""
    home = folder_in("HF_HOME") or user_cache() / "huggingface"
    return folder_in("HF_HUB_CACHE") or folder_in("HUGGINGFACE_HUB_CACHE") or home / "hub"


def models_in(cache: Path, app: App) -> Iterator[Held]:
    elsewhere = "" if cache == folder() else f" --cache-dir {shlex.quote(str(cache))}"
    for entry in entries_of(cache):
        repository = entry.name.removeprefix(_LEAD).replace("--", "/")
        if not (entry.name.startswith(_LEAD) and REPOSITORY.fullmatch(repository)):
            continue
        removal = f"`hf cache rm model/{repository}{elsewhere}` removes all of that repository."
        snapshots = {path: files_below(path, depth=3) for path in _snapshots(cache / entry.name)}
        # A file stays in the snapshot of the commit at which it was downloaded.
        files = {name: path for each in reversed(snapshots.values()) for name, path in each.items()}
        yield from (held for _, held in held_ggufs(app, repository, files, removal))
        for snapshot in [path for path, each in snapshots.items() if _has_weights(each)][:1]:
            name = f"{repository}:{SOURCE}"
            yield Held(app, (name,), snapshot, removal, hub_name=name)


def _snapshots(repository: Path) -> list[Path]:
    """That of `main`, and then the newest."""
    main, ranks = (small_text(repository / "refs" / "main") or "").strip(), {}
    for entry in entries_of(repository / "snapshots"):
        with contextlib.suppress(OSError):
            ranks[Path(entry.path)] = entry.name == main, entry.stat().st_mtime
    return sorted(ranks, key=ranks.__getitem__, reverse=True)[:_MAX_REVISIONS]


def _has_weights(files: dict[str, Path]) -> bool:
    weights = (name for name in files if name.endswith((".safetensors", ".bin")))
    return "config.json" in files and any("/" not in name for name in weights)
