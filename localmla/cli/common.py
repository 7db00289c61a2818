"""Arguments and habits that several commands share."""

import json
import sys
from typing import Annotated, Any

import typer

from localmla.errors import InputError
from localmla.sizes import show_file_size
from localmla.store.install import LARGE_DOWNLOAD_BYTES, Approve, Cost
from localmla.tui.terminal import Terminal


def _lower(text: str) -> str:
    return text.strip().lower()


Model = Annotated[str, typer.Argument(help="A catalogue name, a hub org/name or a folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before a large download.")]
Device = Annotated[str, typer.Option(help="auto, cpu or cuda.", callback=_lower)]
Threads = Annotated[int | None, typer.Option(help="CPU threads. Default: the usable cores.")]
Vram = Annotated[str | None, typer.Option(help="The most VRAM to use: 8GiB, 7.5GB, 80%.")]
KvCache = Annotated[str, typer.Option(help="auto, or fp8 for half the size.", callback=_lower)]


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def approver(terminal: Terminal, yes: bool) -> Approve:
    def approve(cost: Cost) -> None:
        terminal.notice(
            f"{cost.name}: {show_file_size(cost.download_bytes)} to download, "
            f"{show_file_size(cost.installed_bytes)} installed."
        )
        asks = not yes and cost.download_bytes > LARGE_DOWNLOAD_BYTES and has_keyboard()
        if asks:
            terminal.aside("Download it? [y/N] ", style=None)
            if _lower(sys.stdin.readline()) not in ("y", "yes"):
                raise InputError("Nothing was downloaded. Answer y, or pass --yes.")

    return approve


def has_keyboard() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()
