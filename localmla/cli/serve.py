"""`serve`: a local port for OpenAI's and Anthropic's clients."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated

import typer

from localmla.cli import common
from localmla.engine import host as machine
from localmla.engine.options import Options
from localmla.errors import InputError
from localmla.store.install import locate
from localmla.tui.terminal import Terminal

DEFAULT_PORT = 5652  # LMLA on a keypad
CPU_LANES, GPU_LANES = 8, 16
_UNITS_S = {"": 1, "s": 1, "m": 60, "h": 3600}


def serve(
    model: Annotated[str | None, typer.Argument(help="Loaded at once, and the default.")] = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any free one.")] = DEFAULT_PORT,
    api_key: Annotated[
        str | None, typer.Option(envvar="LOCALMLA_API_KEY", help="What clients must send.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Another name that clients call this server by.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="A site whose pages may call it.")
    ] = None,
    alias: Annotated[
        list[str] | None, typer.Option(help="NAME or NAME=MODEL. A * in NAME matches anything.")
    ] = None,
    idle_unload: Annotated[
        str | None, typer.Option(help="Free the memory after so long: 90s, 10m, 1h.")
    ] = None,
    device: common.Device = "auto",
    threads: common.Threads = None,
    vram: common.Vram = None,
    ram: common.Ram = None,
    context: common.Context = None,
    kv_cache: common.KvCache = "auto",
    speculate: common.Speculate = "auto",
    yes: common.Yes = False,
) -> None:
    """Serve the OpenAI and Anthropic APIs on a local port."""
    import asyncio

    from localmla.server.access import Access
    from localmla.server.listener import listen
    from localmla.server.names import Names, parse_alias

    options = Options(
        device, threads, vram, context, kv_cache, ram=ram, shares_context=True, speculate=speculate
    )
    access = Access(api_key, allow_host or (), allow_origin or ())
    aliases = [parse_alias(text, model is not None) for text in alias or ()]
    idle_unload_s = None if idle_unload is None else _seconds(idle_unload)
    terminal = Terminal()

    async def run(names: Names) -> None:
        from localmla.server.pool import Pool
        from localmla.server.service import Service
        from localmla.worker import Worker

        lanes = GPU_LANES if machine.budget(Options(device)).vram_bytes else CPU_LANES

        async def start_worker(folder: Path) -> Worker:
            return await Worker.start(folder, dataclasses.replace(options, lanes=lanes), terminal)

        service = Service(names, Pool(start_worker, idle_unload_s, terminal), access, terminal)
        service.stop_on_signals()
        await service.run_on(listener)

    with listen(host, port, access) as listener:
        if model is not None:
            locate(model, terminal, common.approver(terminal, yes))
        asyncio.run(run(Names(model, aliases)))


def _seconds(text: str) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([smh]?)", text.strip().lower())
    if not match:
        raise InputError(f"--idle-unload is {text!r}. Give a time, like 90s, 10m or 1h.")
    return float(match[1]) * _UNITS_S[match[2]]
