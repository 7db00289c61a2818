"""From a name or a folder to a quantized model on disk."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.config import parse_architecture, read_architecture
from localmla.checkpoint.settings import Settings
from localmla.errors import InputError, ModelError
from localmla.files import check_space, check_unused, partial_of
from localmla.quant.recipe import Recipe
from localmla.reporting import Reporter
from localmla.store.home import Slot
from localmla.store.names import LOCAL, local_name, resolve

LARGE_DOWNLOAD_BYTES = 5 * 10**9


class Cost(NamedTuple):
    name: str
    download_bytes: int
    installed_bytes: int


Approve = Callable[[Cost], None]  # raises to decline


def locate(model: str | os.PathLike[str], reporter: Reporter, approve: Approve) -> Path:
    """A folder to run: the one named, or the installed model, pulled if need be."""
    source = resolve(model)
    return source if isinstance(source, Path) else pull(source, reporter, approve).folder


def pull(source: Path | str, reporter: Reporter, approve: Approve) -> Slot:
    slot = Slot(local_name(source) if isinstance(source, Path) else source)
    if slot.installed and isinstance(source, Path):
        raise InputError(
            f"{slot.name} is installed already. To replace it: localmla rm {slot.name}"
        )
    if not slot.installed:
        with _working_in(slot, reporter):
            if not slot.installed:  # by the process that we waited for
                shutil.rmtree(slot.folder, ignore_errors=True)  # left by a removal that was killed
                _quantize(source, slot, slot.folder, reporter, approve)
    return slot


def quantize_into(
    source: Path | str, out: Path, reporter: Reporter, approve: Approve, recipe: Recipe
) -> None:
    check_unused(out)
    if isinstance(source, str) and Slot(source).installed:
        source = Slot(source).folder
    if isinstance(source, Path):
        _write(source, out, reporter, recipe=recipe)
        return
    with _working_in(slot := Slot(source), reporter):
        _quantize(source, slot, out, reporter, approve)


def architecture_of(source: Path | str) -> Architecture:
    """Downloads no more than a config."""
    if isinstance(source, Path):
        return read_architecture(source)
    if Slot(source).installed:
        return read_architecture(Slot(source).folder)
    from localmla.store.hub import Snapshot

    with tempfile.TemporaryDirectory() as folder:
        return read_architecture(Snapshot(source, Path(folder)).fetch("config.json").parent)


@contextlib.contextmanager
def _working_in(slot: Slot, reporter: Reporter) -> Iterator[None]:
    from filelock import FileLock, Timeout

    lock = FileLock(slot.lock)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        reporter.notice(f"Waiting for another localmla that is pulling {slot.name}.")
        lock.acquire()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            slot.root.rmdir()  # only if nothing came of it
        lock.release()


def _quantize(
    source: Path | str, slot: Slot, out: Path, reporter: Reporter, approve: Approve
) -> None:
    if isinstance(source, Path):
        _write(source, out, reporter)
        return
    if source.lower().startswith(LOCAL):
        raise ModelError(f"{source} is not installed. See `localmla list`.")
    from localmla.store.hub import Snapshot

    # What a killed run has left would count against the free space.
    shutil.rmtree(partial_of(out), ignore_errors=True)
    resuming = slot.download.exists()
    try:
        snapshot = Snapshot(source, slot.download)
        for older in set(slot.download.glob("*")) - {snapshot.folder}:
            shutil.rmtree(older)
        config = Settings.read(snapshot.fetch("config.json"))
        extra_layers = config.whole("num_nextn_predict_layers", 0, least=0, most=16)
        size = Recipe().installed_bytes(parse_architecture(config), extra_layers)
        names = snapshot.needed()
        cost = Cost(slot.name, snapshot.missing_bytes(names), size)
        check_space({slot.download: cost.download_bytes, out: cost.installed_bytes})
        approve(cost)
    except BaseException:
        if not resuming:  # nothing worth keeping has arrived
            shutil.rmtree(slot.download, ignore_errors=True)
        raise
    _write(snapshot.fetch_all(names, reporter), out, reporter, source, snapshot.revision)
    shutil.rmtree(slot.download)


def _write(
    source: Path,
    out: Path,
    reporter: Reporter,
    repository: str | None = None,
    revision: str | None = None,
    recipe: Recipe | None = None,
) -> None:
    read_architecture(source)  # refuses a bad config without the wait for torch
    from localmla.quant.pipeline import write_quantized

    write_quantized(source, out, reporter, repository, revision, recipe)
