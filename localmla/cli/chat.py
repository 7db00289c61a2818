"""`chat`: the terminal app."""

import contextlib
import gc
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from localmla.cli import common
from localmla.cli.serve import DEFAULT_PORT
from localmla.engine.options import Options
from localmla.errors import InputError
from localmla.files import home
from localmla.store.names import resolve

if TYPE_CHECKING:
    from localmla.tui.backends.backend import Backend


def chat(
    model: Annotated[str | None, typer.Argument(help="Default: the one used last.")] = None,
    resume: Annotated[bool, typer.Option("--continue", "-c", help="Open the latest chat.")] = False,
    url: Annotated[str | None, typer.Option(help="Use this OpenAI-compatible server.")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="LOCALMLA_API_KEY", help="For the server.")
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
    """Chat in the terminal, and watch the model at work."""
    options = Options(device, threads, vram, context, kv_cache, ram=ram, speculate=speculate)
    backend = _backend(model, url, api_key, options)
    if not all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr)):
        raise InputError("chat needs a terminal. In a script, use `localmla run MODEL PROMPT`.")

    gc.disable()  # imports make many objects and no garbage
    from localmla.tui.app import ChatApp
    from localmla.tui.backends.finding import find_server
    from localmla.tui.chats.chat import Chat
    from localmla.tui.chats.history import FILE_NAME, History
    from localmla.tui.meter import Meter
    from localmla.tui.session import Session

    gc.freeze()  # or each full collection would hold up a key
    gc.enable()

    # Whoever says how the model is to run wants one of their own.
    may_share = url is None and options == Options()
    finder = (lambda: find_server(DEFAULT_PORT, api_key)) if may_share else None
    with contextlib.closing(History(home() / FILE_NAME)) as history:
        session = Session(backend, history, Meter())
        session.open((resume and history.latest()) or Chat())
        app = ChatApp(session, model, finder, agreed_to_download=yes)
        app.run()
    raise typer.Exit(app.return_code or 0)


def _backend(
    model: str | None, url: str | None, api_key: str | None, options: Options
) -> "Backend":
    if url is None:
        from localmla.tui.backends.local import LocalBackend

        if model is not None:
            resolve(model)  # a mistyped name is refused before the window opens
        return LocalBackend(options, common.where_it_runs)
    if options != Options():
        raise InputError("With --url, the server decides how the model runs. Leave out the rest.")
    from localmla.tui.backends.remote import RemoteBackend

    return RemoteBackend(url, api_key)
