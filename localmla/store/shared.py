"""Folders that localmla has written: checking one, and installing it unchanged."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from localmla.chat.files import CHAT_FILES
from localmla.checkpoint.manifest import MANIFEST, MODEL_CARD, Manifest, read_manifest
from localmla.checkpoint.quantization import PACKING_FILES
from localmla.checkpoint.shards import WEIGHT_FILES, DamagedError
from localmla.errors import ModelError
from localmla.files import sha256
from localmla.quant.staging import new_folder, start_again
from localmla.reporting import Reporter

_HASHING_THREADS = 4
_OBEYED = {*CHAT_FILES, *PACKING_FILES}  # read if present, so adding one changes the model


def manifest_of(folder: Path) -> Manifest:
    if not folder.is_dir() or (manifest := read_manifest(folder)) is None:
        raise ModelError(
            f"{folder} has no {MANIFEST}, so localmla did not write it, or did not finish. Name "
            "the result of `localmla pull` or `localmla quantize`."
        )
    return manifest


def problems_in(folder: Path, reporter: Reporter) -> dict[str, str]:
    """`missing`, `changed` or `added`, by file name. The model card is there to be edited."""
    checksums = manifest_of(folder).sha256
    if not checksums:
        raise ModelError(f"{folder / MANIFEST} has no checksums. Pull or quantize the model again.")
    names = [name for name in checksums if name != MODEL_CARD]
    problems = {name: "missing" for name in names if not (folder / name).is_file()}
    added = {path.name for path in folder.glob("[!.]*")} - {*checksums, MANIFEST, MODEL_CARD}
    obeyed = {name for name in added if name in _OBEYED or name.startswith(WEIGHT_FILES)}
    problems |= dict.fromkeys(sorted(obeyed), "added")
    if others := sorted(added - obeyed):
        reporter.notice(f"These are no part of the model, and are not read: {', '.join(others)}")
    sizes = {
        folder / name: (folder / name).stat().st_size for name in names if name not in problems
    }
    with (
        reporter.task("Checking", sum(sizes.values())) as advance,
        ThreadPoolExecutor(_HASHING_THREADS) as pool,
    ):
        for path, checksum in zip(sizes, pool.map(sha256, sizes), strict=True):
            advance(sizes[path])
            if checksum != checksums[path.name]:
                problems[path.name] = "changed"
    return problems


def in_words(problems: dict[str, str]) -> str:
    shown = [f"{name} is {problem}" for name, problem in list(problems.items())[:5]]
    more = len(problems) - len(shown)
    return ", ".join(shown) + (f", and {more} more files are too" if more else "")


def copy_unchanged(folder: Path, out: Path, title: str, links: bool, reporter: Reporter) -> None:
    """With `links`, the folder is our own download, whose files need no second copy."""
    from localmla.checkpoint.reader import Checkpoint

    # The manifest comes first, as the record of which files in the partial folder are ours.
    names = [name for name in (MANIFEST, *manifest_of(folder).sha256) if (folder / name).is_file()]
    with new_folder(out, MANIFEST, reporter) as partial:
        start_again(partial)
        with reporter.task("Copying", len(names)) as advance:
            for name in names:
                _bring(folder / name, partial / name, links)
                advance(1)
        if problems := problems_in(partial, reporter):
            raise DamagedError(
                f"{title} does not match its checksums: {in_words(problems)}. Get a new copy, or "
                f"delete its {MANIFEST} if the change is meant."
            )
        Checkpoint(partial)


def _bring(source: Path, target: Path, links: bool) -> None:
    if links and not source.is_symlink():
        with contextlib.suppress(OSError):  # another disk, or one that has no hard links
            target.hardlink_to(source)
            return
    shutil.copyfile(source, target)
