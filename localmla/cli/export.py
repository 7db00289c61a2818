"""`export`: a folder for other engines."""

from pathlib import Path
from typing import Annotated

import typer

from localmla.cli import common
from localmla.files import expanded, folder_bytes
from localmla.quant.staging import check_unused
from localmla.sizes import show_file_size
from localmla.store.install import runnable
from localmla.tui.terminal import Terminal, write


def export(
    model: common.Model,
    out: Annotated[Path, typer.Option(help="A new or empty folder for the result.")],
    base: common.Base = None,
    yes: common.Yes = False,
    as_json: common.Json = False,
) -> None:
    """Write a folder that transformers, vLLM and SGLang load."""
    out, terminal = expanded(out).absolute(), Terminal()
    check_unused(out)
    source = runnable(model, terminal, common.approver(terminal, yes), base)
    if source.held:
        terminal.notice(source.held.notice_without_presets)
    from localmla.quant.export.folder import write_export

    write_export(source.path, out, terminal, source.base)
    if as_json:
        common.print_json({"path": str(out), "size_bytes": folder_bytes(out)})
    else:
        write(f"{out} is ready ({show_file_size(folder_bytes(out))}).\n")
