"""`list` and `rm`."""

import contextlib
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from localmla.cli.common import Json, print_json
from localmla.cli.completion import installed_models
from localmla.engine.options import Options
from localmla.engine.planning.budget import Budget
from localmla.errors import InputError, LocalmlaError
from localmla.files import disk_bytes, folder_bytes, in_short
from localmla.retrieval.layout import RetrievalKind
from localmla.sizes import show_file_size, show_memory
from localmla.store.apps.held import Held
from localmla.store.apps.survey import survey
from localmla.store.catalogue import Listing, catalogue, catalogue_mistakes
from localmla.store.fit import where_it_runs
from localmla.store.home import Slot
from localmla.store.names import held_models, resolve
from localmla.store.owned import SOURCE
from localmla.store.tables import table_bytes_at
from localmla.tui.terminal import Terminal, write, write_table

_TABLE = "table_bytes"  # of an n-gram table. It only decides where a model runs


def list_models(
    vram: Annotated[
        str | None, typer.Option(help="Judge for this much VRAM: 8GiB, 7.5GB, 80%.")
    ] = None,
    ram: Annotated[str | None, typer.Option(help="Judge for this much RAM: 32GiB, 80%.")] = None,
    as_json: Json = False,
) -> None:
    """Show the installed models, those that other apps hold, and those on offer."""
    budget = Budget.of(Options(vram=vram, ram=ram))
    slots = Slot.all()
    installed = [
        {**_describe(each.name, each.folder, folder_bytes(each.folder)), "scheme": each.scheme}
        | {_TABLE: table_bytes_at(each.folder)}
        for slot in slots
        for each in slot.schemes()
    ]
    kept = [
        _describe(f"{slot.name}:{SOURCE}", slot.kept.folder / revision, disk_bytes(files))
        for slot in slots
        for revision in slot.kept.names()
        if (files := slot.kept.files_of(revision))
    ]
    unfinished = [
        _describe(slot.name, slot.root, disk_bytes(leftovers))
        for slot in slots
        if (leftovers := slot.leftovers())
    ]
    for mistake in catalogue_mistakes():
        Terminal().notice(mistake)
    available = [_offer(one) for one in catalogue().values() if not Slot(one.repository).schemes()]
    held = _held()
    for model in (*installed, *held, *available):
        size, table = model["size_bytes"], model.pop(_TABLE)
        model["runs"] = where_it_runs(size, budget, table) if size else ""
        if model.get("problem"):
            model["runs"] = "no"
        elif model.get("scheme") in get_args(RetrievalKind):
            model["runs"] = where_it_runs(model["size_bytes"], Budget(None, budget.ram_bytes))
    groups = {
        "installed": installed,
        "kept": kept,
        "unfinished": unfinished,
        "held": held,
        "available": available,
    }
    if as_json:
        print_json(groups)
        return
    if vram or ram:
        card = f"{show_memory(budget.vram_bytes)} of VRAM" if budget.vram_bytes else "no GPU"
        memory = f"{card} and {show_memory(budget.ram_bytes)} of RAM"
        Terminal().aside(f"With {memory}, by size alone. `localmla plan MODEL` is exact.\n")
    # Two tables, since a long name here would leave a description there no room.
    offers = groups.pop("available")
    if rows := [_row(state, model) for state, models in groups.items() for model in models]:
        write_table(("Model", "State", "Size", "Runs"), rows)
        write("\n")
    if problems := [f"{one['name']}: {one['problem']}" for one in held if one["problem"]]:
        write("\n".join(problems) + "\n\n")
    write_table(("Available", "Size", "Download", "Runs", "About"), map(_offer_row, offers))


def remove(
    model: Annotated[
        str, typer.Argument(help="A name from `localmla list`.", autocompletion=installed_models)
    ],
    as_json: Json = False,
) -> None:
    """Remove a model.

    After an unfinished pull, a bare name removes only what that has left.
    """
    slot = resolve(model)
    if isinstance(slot, Held):
        if not (leftovers := _unfinished_copy(slot, model)):
            raise InputError(
                f"{slot.name} belongs to {slot.app.title}, and localmla changes nothing there. "
                f"{slot.removal}"
            )
        slot = leftovers
    if isinstance(slot, Path):
        what = "folder" if slot.is_dir() else "file"
        raise InputError(f"{slot} is a {what}. rm takes a name from `localmla list`.")
    what, freed, spared = slot.remove()
    if spared:
        names = in_short([str(path) for path in spared])
        Terminal().notice(f"Left alone, since localmla has no record of writing it: {names}.")
    if as_json:
        print_json({"name": slot.name, "freed_bytes": freed})
    else:
        write(f"Removed {what}, which frees {show_file_size(freed)}.\n")
        _say_what_stays(slot, Terminal())


def _unfinished_copy(held: Held, name: str) -> Slot | None:
    """A repository's bare name also stands for what a pull of it has left."""
    slot = Slot(held.hub_name.partition(":")[0])
    is_meant = slot.repository.lower() == name.strip().lower()
    return slot if is_meant and (slot.leftovers() or slot.kept.paths()) else None


def _say_what_stays(slot: Slot, terminal: Terminal) -> None:
    from localmla.engine.cache.disk.store import Store

    if others := ", ".join(each.name for each in slot.schemes()):
        terminal.aside(f"Still installed: {others}.\n")
    with contextlib.suppress(LocalmlaError, OSError):  # the model is gone all the same
        if nbytes := Store().usage().size_bytes:
            size = show_file_size(nbytes)
            terminal.aside(f"Saved prompts take {size}: `localmla cache clear` deletes them.\n")


def _describe(name: str, path: Path, nbytes: int) -> dict[str, Any]:
    return {"name": name, "path": str(path), "size_bytes": nbytes}


def _held() -> list[dict[str, Any]]:
    surveys = ((name, held, survey(held)) for name, held in held_models().items())
    return [
        {
            **_describe(name, held.path, facts.size_bytes),
            "app": held.app.key,
            "holder": held.app.title,
            "problem": facts.problem or None,
            _TABLE: facts.table_bytes,
        }
        for name, held, facts in surveys
        if facts
    ]


def _offer(listing: Listing) -> dict[str, Any]:
    ready = {"repository": listing.ready_quantized, "download_bytes": round(listing.ready_gb * 1e9)}
    return {
        "name": listing.name,
        "repository": listing.repository,
        "description": listing.description,
        "download_bytes": round(listing.download_gb * 1e9),
        "size_bytes": round(listing.installed_gb * 1e9),
        _TABLE: round(listing.table_gb * 1e9),
        "ready_quantized": ready if listing.ready_quantized else None,
    }


def _row(state: str, model: dict[str, Any]) -> list[str]:
    state = model.get("holder", state).removeprefix("the ")
    return [model["name"], state, show_file_size(model["size_bytes"]), model.get("runs", "")]


def _offer_row(offer: dict[str, Any]) -> list[str]:
    sizes = (offer[key] for key in ("size_bytes", "download_bytes"))
    shown = (show_file_size(size) if size else "" for size in sizes)
    about = offer["description"]
    if ready := offer["ready_quantized"]:
        smaller = f"{ready['repository']} is {show_file_size(ready['download_bytes'])}"
        about = f"{about}. {smaller}" if about else smaller
    return [offer["name"], *shown, offer["runs"], about]
