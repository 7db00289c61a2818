"""`pull` and `quantize`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from localmla.cli import common
from localmla.cli.common import GroupSize, Json, Scheme, Threads, Yes
from localmla.cli.completion import any_model
from localmla.cli.showing import describe, size_rows
from localmla.engine.options import Options
from localmla.errors import InputError
from localmla.files import expanded
from localmla.quant.corpus import read_documents
from localmla.quant.job import Wanted
from localmla.quant.recipe_file import make_recipe
from localmla.retrieval.layout import retrieval_kind
from localmla.sizes import parse_size, show_file_size
from localmla.store import install
from localmla.store.gguf_choice import ChoiceNeededError
from localmla.store.home import Slot
from localmla.store.making import Order
from localmla.store.names import held_source, local_name, parse_name, resolve_source
from localmla.store.runnable import Runnable
from localmla.tui.terminal import Terminal, write, write_table

_USUAL_ERRORS = "Errors of about 10% are usual at 4 bits, 20% at 3 and 35% at 2. "

Source = Annotated[
    str,
    typer.Argument(
        help="A catalogue name, a hub org/name[:TYPE], a folder or a GGUF file.",
        autocompletion=any_model,
    ),
]
RecipeFile = Annotated[
    Path | None, typer.Option(help="A TOML file that sets schemes by role or layer.")
]
Size = Annotated[
    str | None, typer.Option(help="Choose the bits of each layer to fill this size: 40GB, 700MB.")
]
Fit = Annotated[
    bool, typer.Option("--fit", help="The same for this machine's memory, if int4 is too large.")
]
Calibrate = Annotated[
    bool | None,
    typer.Option(
        "--calibrate/--no-calibrate",
        help="Fit weights to much text, or to none. Default: a short built-in text.",
        show_default=False,
    ),
]
CalibrationData = Annotated[
    Path | None, typer.Option(help="Text or JSON Lines to calibrate on. Default: the model's own.")
]
Base = Annotated[
    str | None,
    typer.Option(
        help="The original model of a LoRA adapter, or of a GGUF file.", autocompletion=any_model
    ),
]
KeepSource = Annotated[
    bool, typer.Option("--keep-source", help="Keep the download, as MODEL:source.")
]


def pull(
    model: Source,
    scheme: Scheme = None,
    group_size: GroupSize = None,
    recipe: RecipeFile = None,
    size: Size = None,
    fit: Fit = False,
    calibrate: Calibrate = None,
    calibration_data: CalibrationData = None,
    base: Base = None,
    name: Annotated[str | None, typer.Option(help="Install it under this name.")] = None,
    keep_source: KeepSource = False,
    threads: Threads = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Download a model, quantize it and install it. A GGUF file is installed as it is."""
    wanted = _wanted(scheme, group_size, recipe, calibrate, calibration_data)
    wanted = _within(wanted, size, fit, threads)
    order, terminal = Order(resolve_source(model), wanted, base, keep_source), Terminal()
    target = None if name is None else parse_name(name)
    if held := held_source(model):
        target = target or local_name(held)
        terminal.notice(held.notice_without_presets)
    try:
        slot = install.pull(order, target, terminal, common.approver(terminal, yes))
    except KeyboardInterrupt:
        terminal.notice("\nStopped. The same command goes on from here.")
        raise
    except ChoiceNeededError as choice:
        if not wanted.is_default or name or base:
            raise
        _show_choices(choice, as_json)
    else:
        _report(slot.name, slot.folder, as_json)


def quantize(
    source: Source,
    out: Annotated[Path, typer.Option(help="A new or empty folder for the result.")],
    scheme: Scheme = None,
    group_size: GroupSize = None,
    recipe: RecipeFile = None,
    size: Size = None,
    fit: Fit = False,
    calibrate: Calibrate = None,
    calibration_data: CalibrationData = None,
    base: Base = None,
    keep_source: KeepSource = False,
    threads: Threads = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Quantize a model into a folder."""
    wanted = _wanted(scheme, group_size, recipe, calibrate, calibration_data)
    wanted = _within(wanted, size, fit, threads)
    order, terminal = Order(resolve_source(source), wanted, base, keep_source), Terminal()
    out = expanded(out).absolute()
    if held := held_source(source):
        terminal.notice(held.notice_without_presets)
    install.quantize_into(order, out, terminal, common.approver(terminal, yes))
    _report(str(out), out, as_json)


def _wanted(
    scheme: str | None,
    group_size: int | None,
    file: Path | None,
    calibrate: bool | None,
    data: Path | None,
) -> Wanted:
    recipe = make_recipe(scheme, group_size, file and expanded(file))
    if data is None:
        return Wanted(recipe, bool(calibrate), data_free=calibrate is False)
    read_documents(data := expanded(data))  # a bad file is refused before any download
    return Wanted(recipe, True, data, data_free=calibrate is False)


def _within(wanted: Wanted, size: str | None, fit: bool, threads: int | None) -> Wanted:
    size_bytes = None if size is None or "%" in size else parse_size(size, 0)
    if size is not None and not size_bytes:
        raise InputError(f"--size is {size[:100]!r}. Write it like 40GB, or use --fit.")
    return replace(
        wanted, size_bytes=size_bytes, fits=fit, threads=Options(threads=threads).threads
    )


def _show_choices(error: ChoiceNeededError, as_json: bool) -> None:
    files = [
        {
            "name": f"{error.repository}:{one.model.tag}",
            "type": one.model.tag,
            "files": one.model.parts,
            "size_bytes": one.size_bytes,
            "runs": one.runs,
            "installed": Slot(error.repository, file=one.model.file).find() is not None,
            "recommended": one is error.best,
        }
        for one in error.choices
    ]
    best = f"{error.repository}:{error.best.model.tag}"
    if as_json:
        common.print_json({"repository": error.repository, "choices": files, "recommended": best})
        return
    write_table(("Type", "Size", "Runs", "", "File"), map(_choice_row, files))
    Terminal().notice(
        f"Nothing was installed. The best for this machine: localmla pull {shlex.quote(best)}"
    )


def _choice_row(file: dict[str, Any]) -> list[str]:
    marks = ", ".join(mark for mark in ("recommended", "installed") if file[mark])
    first, *others = file["files"]
    name = f"{first} and {len(others)} more" if others else first
    return [file["type"], show_file_size(file["size_bytes"]), file["runs"], marks, name]


def _report(name: str, folder: Path, as_json: bool) -> None:
    model = describe(name, Runnable.at(folder))
    if as_json:
        keys = ("name", "path", "size_bytes", "scheme", "bits_per_weight", "largest_errors")
        common.print_json({key: model[key] for key in keys})
        return
    write(f"{name} is ready ({show_file_size(model['size_bytes'])}).\n")
    if rows := size_rows(model):
        write_table(("", ""), rows)
    usual = _USUAL_ERRORS if model["largest_errors"] else ""
    command = "serve" if retrieval_kind(folder) else f"chat {shlex.quote(name)}"
    Terminal().aside(f"{usual}Next: localmla {command}\n")
