"""`pull`, `quantize`, `list` and `rm`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from localmla.cli.common import Json, Model, Yes, approver, print_json, where_it_runs
from localmla.engine import host
from localmla.engine.options import Options
from localmla.errors import InputError
from localmla.files import folder_bytes
from localmla.quant.recipe_file import make_recipe
from localmla.sizes import show_file_size
from localmla.store import install
from localmla.store.catalogue import catalogue
from localmla.store.home import Slot
from localmla.store.names import resolve
from localmla.tui.terminal import Terminal, write, write_table


def pull(model: Model, yes: Yes = False, as_json: Json = False) -> None:
    """Download a model, quantize it and install it."""
    terminal = Terminal()
    slot = install.pull(resolve(model), terminal, approver(terminal, yes))
    _report(slot.name, slot.folder, as_json)


def quantize(
    source: Model,
    out: Annotated[Path, typer.Option(help="A new or empty folder for the result.")],
    scheme: str | None = None,
    group_size: int | None = None,
    recipe: Path | None = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Quantize a model into a folder."""
    terminal = Terminal()
    out = out.expanduser().absolute()
    install.quantize_into(
        resolve(source),
        out,
        terminal,
        approver(terminal, yes),
        make_recipe(scheme, group_size, recipe),
    )
    _report(str(out), out, as_json)


def list_models(as_json: Json = False) -> None:
    """Show the installed models, and those on offer."""
    slots = Slot.all()
    installed = [_describe(slot.name, slot.folder) for slot in slots if slot.installed]
    leftovers = [
        {"name": slot.name, "path": str(slot.root), "size_bytes": nbytes}
        for slot in slots
        if (nbytes := sum(map(folder_bytes, slot.leftovers())))
    ]
    available: list[dict[str, Any]] = [
        {
            "name": listing.name,
            "repository": listing.repository,
            "description": listing.description,
            "download_bytes": round(listing.download_gb * 1e9),
            "size_bytes": round(listing.installed_gb * 1e9),
        }
        for listing in catalogue().values()
        if not Slot(listing.repository).installed
    ]
    budget = host.budget(Options())
    for model in (*installed, *available):
        model["runs"] = where_it_runs(model["size_bytes"], budget)
    groups = {"installed": installed, "unfinished": leftovers, "available": available}
    if as_json:
        print_json(groups)
        return
    rows = (_row(state, model) for state, models in groups.items() for model in models)
    write_table(("Model", "State", "Size", "Download", "Runs", "About"), rows)


def remove(
    model: Annotated[str, typer.Argument(help="A name from `localmla list`.")],
    as_json: Json = False,
) -> None:
    """Remove what an unfinished pull has left, or else the installed model."""
    source = resolve(model)
    if isinstance(source, Path):
        raise InputError(f"{source} is a folder. rm takes a name from `localmla list`.")
    slot = Slot(source)
    freed = slot.remove()
    if as_json:
        print_json({"name": slot.name, "freed_bytes": freed})
    else:
        what = f"the unfinished files of {slot.name}" if slot.installed else slot.name
        write(f"Removed {what}, which frees {show_file_size(freed)}.\n")


def _describe(name: str, folder: Path) -> dict[str, Any]:
    return {"name": name, "path": str(folder), "size_bytes": folder_bytes(folder)}


def _report(name: str, folder: Path, as_json: bool) -> None:
    model = _describe(name, folder)
    if as_json:
        print_json(model)
    else:
        write(f"{name} is ready ({show_file_size(model['size_bytes'])}).\n")


def _row(state: str, model: dict[str, Any]) -> list[str]:
    sizes = (model.get(key) for key in ("size_bytes", "download_bytes"))
    shown = (show_file_size(size) if size else "" for size in sizes)
    return [model["name"], state, *shown, model.get("runs", ""), model.get("description", "")]
