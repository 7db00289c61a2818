"""`pull` and `quantize`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from localmla.cli import common
from localmla.cli.common import GroupSize, Json, Scheme, Yes
from localmla.cli.completion import any_model
from localmla.cli.showing import describe, size_rows
from localmla.files import expanded
from localmla.quant.corpus import read_documents
from localmla.quant.job import Wanted
from localmla.quant.recipe_file import make_recipe
from localmla.sizes import show_file_size
from localmla.store import install
from localmla.store.making import Order
from localmla.store.names import parse_name, resolve_source
from localmla.tui.terminal import Terminal, write, write_table

Source = Annotated[
    str,
    typer.Argument(
        help="A catalogue name, a hub org/name, a folder or a GGUF file.", autocompletion=any_model
    ),
]
RecipeFile = Annotated[
    Path | None, typer.Option(help="A TOML file that sets schemes by role or layer.")
]
Calibrate = Annotated[
    bool, typer.Option("--calibrate", help="Round int4 weights with GPTQ: slower, and closer.")
]
CalibrationData = Annotated[
    Path | None, typer.Option(help="Text or JSON Lines to calibrate on. Default: the model's own.")
]
Base = Annotated[
    str | None,
    typer.Option(
        help="The original model of a GGUF file or a LoRA adapter.", autocompletion=any_model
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
    calibrate: Calibrate = False,
    calibration_data: CalibrationData = None,
    base: Base = None,
    name: Annotated[str | None, typer.Option(help="Install it under this name.")] = None,
    keep_source: KeepSource = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Download a model, quantize it and install it."""
    wanted = _wanted(scheme, group_size, recipe, calibrate, calibration_data)
    order, terminal = Order(resolve_source(model), wanted, base, keep_source), Terminal()
    target = None if name is None else parse_name(name)
    try:
        slot = install.pull(order, target, terminal, common.approver(terminal, yes))
    except KeyboardInterrupt:
        terminal.notice("\nStopped. The same command goes on from here.")
        raise
    _report(slot.name, slot.folder, as_json)


def quantize(
    source: Source,
    out: Annotated[Path, typer.Option(help="A new or empty folder for the result.")],
    scheme: Scheme = None,
    group_size: GroupSize = None,
    recipe: RecipeFile = None,
    calibrate: Calibrate = False,
    calibration_data: CalibrationData = None,
    base: Base = None,
    keep_source: KeepSource = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Quantize a model into a folder."""
    wanted = _wanted(scheme, group_size, recipe, calibrate, calibration_data)
    order, terminal = Order(resolve_source(source), wanted, base, keep_source), Terminal()
    out = expanded(out).absolute()
    install.quantize_into(order, out, terminal, common.approver(terminal, yes))
    _report(str(out), out, as_json)


def _wanted(
    scheme: str | None,
    group_size: int | None,
    file: Path | None,
    calibrate: bool,
    data: Path | None,
) -> Wanted:
    recipe = make_recipe(scheme, group_size, file and expanded(file))
    if data is None:
        return Wanted(recipe, calibrate)
    read_documents(data := expanded(data))  # a bad file is refused before any download
    return Wanted(recipe, True, data)


def _report(name: str, folder: Path, as_json: bool) -> None:
    model = describe(name, folder)
    if as_json:
        keys = ("name", "path", "size_bytes", "scheme", "bits_per_weight", "largest_errors")
        common.print_json({key: model[key] for key in keys})
        return
    write(f"{name} is ready ({show_file_size(model['size_bytes'])}).\n")
    if rows := size_rows(model):
        write_table(("", ""), rows)
    usual = "Errors of about 10% are usual at 4 bits. " if model["largest_errors"] else ""
    Terminal().aside(f"{usual}Next: localmla chat {shlex.quote(name)}\n")
