"""The config and tokenizer that `--base` lends to a GGUF file that runs in place."""

import shutil
from pathlib import Path

from localmla.chat.files import VOCABULARIES
from localmla.errors import InputError, ModelError
from localmla.files import home
from localmla.quant.staging import new_folder
from localmla.reporting import Reporter
from localmla.store.gguf_install import base_files
from localmla.store.home import Slot
from localmla.store.names import Model, resolve_source
from localmla.store.origin import refuse_lfs_pointers_in


def base_folder(name: Model, reporter: Reporter) -> Path:
    """No weights are fetched, and the small files only once."""
    try:
        base = resolve_source(name)
    except ModelError as error:
        raise ModelError(f"The base {error} Name another with --base MODEL.") from None
    folder = base if isinstance(base, Path) else _at_hand(base) or _fetched(base, reporter)
    if not (folder / "config.json").is_file():
        raise InputError(f"The base {name} has no config.json. Name the original with --base.")
    refuse_lfs_pointers_in(folder)
    return folder


def _at_hand(slot: Slot) -> Path | None:
    """Any scheme has the config."""
    named = slot.find() if slot.scheme else None
    folders = [*(each.folder for each in ([named] if named else slot.schemes())), _place(slot)]
    return next((f for f in folders if (f / "config.json").is_file()), slot.kept_source())


def _place(slot: Slot) -> Path:
    return home() / "cache" / "bases-1" / slot.root.name


def _fetched(slot: Slot, reporter: Reporter) -> Path:
    if not slot.on_hub:
        raise slot.not_installed()
    from localmla.store.snapshot import Snapshot

    with Snapshot.for_a_look(Slot(slot.repository), reporter) as snapshot:
        if snapshot.kind != "model" or not set(snapshot.present) & set(VOCABULARIES):
            raise InputError(
                f"The base {slot.name} has no config and tokenizer. Name the original with --base."
            )
        snapshot.fetch_all(names := base_files(snapshot), reporter)
        with new_folder(_place(slot), "config.json", reporter) as partial:
            for name in names:
                shutil.copyfile(snapshot.fetch(name), partial / name)
    return _place(slot)
