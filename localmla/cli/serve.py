"""`serve`: a local port for the clients of OpenAI, Anthropic and Ollama."""

import functools
from typing import Annotated

import typer

from localmla.cli import common
from localmla.cli.completion import any_model
from localmla.cli.handover import hand_over
from localmla.cli.settings import NO_SAMPLING_FLAGS, Settings
from localmla.engine.options import Options
from localmla.errors import InputError
from localmla.sizes import parse_seconds
from localmla.store.install import runnable
from localmla.store.runnable import Runnable
from localmla.tui.terminal import Terminal

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 5652  # LMLA on a keypad


def serve(
    ctx: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(help="Loaded at once, and the default.", autocompletion=any_model),
    ] = None,
    host: Annotated[
        str | None, typer.Option(help=f"Default: {DEFAULT_HOST}. Any but loopback needs a key.")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help=f"Default: {DEFAULT_PORT}. 0 is any free one."),
    ] = None,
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
    device: common.Device = None,
    threads: common.Threads = None,
    vram: common.Vram = None,
    ram: common.Ram = None,
    context: common.Context = None,
    kv_cache: common.KvCache = None,
    speculate: common.Speculate = None,
    base: common.Base = None,
    engine: Annotated[
        str | None,
        common.choice(
            ("vllm", "sglang"), "Hand over to vllm or sglang, with any further arguments."
        ),
    ] = None,
    tensor_parallel: Annotated[
        int | None, typer.Option(min=1, help="With --engine: how many GPUs share each layer.")
    ] = None,
    yes: common.Yes = False,
) -> None:
    """Serve the OpenAI, Anthropic and Ollama APIs on a local port."""
    import asyncio

    from localmla.server.access import Access
    from localmla.server.listener import listen
    from localmla.server.names import Names, parse_alias

    terminal = Terminal()
    settings = Settings.read(terminal)
    memory = {"vram": vram, "ram": ram, "context": context, "kv_cache": kv_cache}
    flags = {"device": device, "threads": threads, "speculate": speculate, **memory}
    options_for = functools.partial(settings.options, **flags, **NO_SAMPLING_FLAGS)
    chosen = settings.values(host=host, port=port, api_key=api_key)
    host, port = chosen.get("host", DEFAULT_HOST), chosen.get("port", DEFAULT_PORT)
    access = Access(chosen.get("api_key"), allow_host or (), allow_origin or ())
    aliases = [parse_alias(text, model is not None) for text in alias or ()]
    common.check_base(model, base)
    if engine is not None:
        context = settings.options(model, context=context).context
        hand_over(ctx, (host, port), access, context, terminal)
    options_for(model)  # a mistake is refused before a download, not after it
    idle_unload = settings.values(idle_unload=idle_unload).get("idle_unload")
    idle_unload_s = None if idle_unload is None else parse_seconds(idle_unload, "--idle-unload")
    if tensor_parallel is not None:
        raise InputError("localmla runs on one GPU. For more, add --engine vllm or sglang.")

    async def run(names: Names) -> None:
        from localmla.server.placing import Placer
        from localmla.server.pool import Pool
        from localmla.server.service import Service

        def options_of(source: Runnable | None) -> Options:
            return options_for((source.held or source.path) if source else None)

        pool = Pool(Placer(options_of, names.default, terminal), idle_unload_s, terminal)
        service = Service(names, pool, access, terminal)
        service.stop_on_signals()
        await service.run_on(listener)

    with listen(host, port, access) as listener:
        lent = None
        if model is not None:
            source = runnable(model, terminal, common.approver(terminal, yes), base)
            lent = source.base if base else None
        asyncio.run(run(Names(model, aliases, lent)))
