"""Arguments and habits that several commands share."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from localmla.cli.completion import any_model, models_at_hand, one_of
from localmla.engine.options import CHOICES, Options
from localmla.engine.planning.budget import Budget
from localmla.errors import InputError
from localmla.formats.format import GROUP_SIZES
from localmla.quant.recipe import SCHEMES
from localmla.sizes import parse_context, show_file_size
from localmla.store.apps.holdings import Holdings
from localmla.store.catalogue import catalogue
from localmla.store.fit import where_it_runs
from localmla.store.install import LARGE_DOWNLOAD_BYTES
from localmla.store.making import Approve, Cost
from localmla.store.names import name_of
from localmla.tui.terminal import Terminal


def choice(words: Iterable[object], help: str) -> Any:
    return typer.Option(help=help, autocompletion=one_of(words))


_MODEL = "A name or hub org/name, with any :scheme or :TYPE, a folder or a GGUF file."
Model = Annotated[str, typer.Argument(help=_MODEL, autocompletion=any_model)]
InstalledModel = Annotated[str, typer.Argument(help=_MODEL, autocompletion=models_at_hand)]
Base = Annotated[
    str | None,
    typer.Option(
        help="A model whose config and tokenizer replace a GGUF file's.", autocompletion=any_model
    ),
]
Scheme = Annotated[str | None, choice(SCHEMES, "int4, int3, int2, w8a8, fp8, nf4 or none.")]
GroupSize = Annotated[int | None, choice(GROUP_SIZES, "For int4: 32, 64 or 128.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before a large download.")]
# Where one of these is None, the settings decide.
Device = Annotated[str | None, choice(CHOICES["device"], "auto (the default), cpu or cuda.")]
Threads = Annotated[int | None, typer.Option(help="CPU threads. Default: the usable cores.")]
Vram = Annotated[str | None, typer.Option(help="The most VRAM to use: 8GiB, 7.5GB, 80%.")]
Ram = Annotated[str | None, typer.Option(help="The most RAM to use: 32GiB, 80%.")]
Context = Annotated[
    int | None,
    typer.Option(
        help="Tokens of prompt and reply: 32768 or 32k.", parser=parse_context, metavar="<int>"
    ),
]
KvCache = Annotated[
    str | None, choice(CHOICES["kv_cache"], "auto (the default), or fp8 for half the size.")
]
Speculate = Annotated[
    str | None,
    choice(
        CHOICES["speculate"],
        "Where draft tokens come from: auto (the default), off, lookup or mtp.",
    ),
]


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def check_base(model: str | None, base: str | None) -> None:
    if base is not None and model is None:
        raise InputError("--base goes with a GGUF file. Name that too.")


def approver(terminal: Terminal, yes: bool) -> Approve:
    def approve(cost: Cost) -> None:
        place = where_it_runs(cost.installed_bytes, Budget.of(Options()), cost.table_bytes)
        terminal.notice(
            f"{cost.name}: {show_file_size(cost.download_bytes)} to download, "
            f"{show_file_size(cost.installed_bytes)} installed. "
            f"It would run {place}."
        )
        listing = catalogue().get(cost.name)
        if listing and listing.ready_quantized and listing.ready_gb * 1e9 < cost.download_bytes:
            terminal.notice(
                f"A ready-quantized one is a smaller download, of about {listing.ready_gb:g} GB: "
                f"localmla pull {listing.ready_quantized} --name {listing.name}"
            )
        for held in Holdings().named(cost.name)[:3] if cost.download_bytes else ():
            terminal.notice(f"{name_of(held)}, from {held.app.title}, runs with no download.")
        if not yes and cost.download_bytes > LARGE_DOWNLOAD_BYTES and not _agrees(terminal):
            raise InputError("Nothing was downloaded. Answer y, or pass --yes.")

    return approve


def _agrees(terminal: Terminal) -> bool:
    """True with no terminal to ask. When a prompt is piped in, the terminal is that of stderr."""
    for stream in (sys.stdin, sys.stderr):
        if stream and stream.isatty():
            terminal.aside("Download it? [y/N] ", style=None)
            with Path(os.ttyname(stream.fileno())).open(errors="replace") as keyboard:
                return keyboard.readline().strip().lower() in ("y", "yes")
    return True
