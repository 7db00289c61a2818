"""The exports that `serve --engine` keeps: one for each model, made again when that changes."""

import hashlib
from pathlib import Path

from localmla.checkpoint.gguf.file import parts_of
from localmla.checkpoint.manifest import MANIFEST
from localmla.checkpoint.settings import Settings
from localmla.files import delete, holding_lock
from localmla.quant.export import EXPORT_MARK, EXPORT_VERSION
from localmla.reporting import Reporter
from localmla.store.owned import export_files, exports_of
from localmla.store.runnable import Runnable


def kept_export(source: Runnable, reporter: Reporter) -> Path:
    model = source.path
    if source.held:
        reporter.notice(source.held.notice_without_presets)
    config = Settings.read(model / "config.json", optional=model.is_file())
    if config.values.get(EXPORT_MARK) == EXPORT_VERSION and not (model / MANIFEST).exists():
        return model.absolute()  # with a manifest, it is an export that was quantized again
    place = exports_of(model)
    export = place / _fingerprint(source)
    waiting = f"Waiting for another localmla that is exporting {model}."
    with holding_lock(place.with_suffix(".lock"), lambda: reporter.notice(waiting)):
        if not (export / "config.json").is_file():
            from localmla.quant.export.folder import write_export

            delete(export_files(model))
            reporter.notice(f"Exporting to {export}, which is kept for the next time.")
            write_export(model, export, reporter, source.base)
    return export


def _fingerprint(source: Runnable) -> str:
    """No program can change a file and keep its time of change."""
    model, lent = source.path, sorted(source.base.iterdir()) if source.base else ()
    paths = sorted(model.iterdir()) if model.is_dir() else (*lent, *parts_of(model))
    seen = {path.name: path.stat() for path in paths if path.is_file()}
    seen.pop(MANIFEST, None)  # `eval` writes its results there
    facts = [(name, status.st_size, status.st_ctime_ns) for name, status in seen.items()]
    return hashlib.sha256(ascii([EXPORT_VERSION, facts]).encode()).hexdigest()[:16]
