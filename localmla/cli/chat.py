"""`chat`: the terminal app."""

import contextlib
import functools
import gc
import sys
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from localmla.cli import common
from localmla.cli.completion import any_model
from localmla.cli.serve import DEFAULT_PORT
from localmla.cli.settings import NO_SAMPLING_FLAGS, Settings, given
from localmla.errors import InputError
from localmla.files import home
from localmla.store.bases import base_folder
from localmla.store.names import resolve
from localmla.tui.terminal import Terminal

if TYPE_CHECKING:
    from localmla.tui.app import FindServer
    from localmla.tui.backends.backend import Backend
    from localmla.tui.chats.knobs import Values


def chat(
    model: Annotated[
        str | None, typer.Argument(help="Default: the one used last.", autocompletion=any_model)
    ] = None,
    resume: Annotated[bool, typer.Option("--continue", "-c", help="Open the latest chat.")] = False,
    url: Annotated[str | None, typer.Option(help="Use this OpenAI-compatible server.")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="LOCALMLA_API_KEY", help="For the server.")
    ] = None,
    device: common.Device = None,
    threads: common.Threads = None,
    vram: common.Vram = None,
    ram: common.Ram = None,
    context: common.Context = None,
    kv_cache: common.KvCache = None,
    speculate: common.Speculate = None,
    base: common.Base = None,
    yes: common.Yes = False,
) -> None:
    """Chat in the terminal, and watch the model at work."""
    memory = {"vram": vram, "ram": ram, "context": context, "kv_cache": kv_cache}
    flags = {"device": device, "threads": threads, "speculate": speculate, **memory}
    common.check_base(model, base)
    if url is None:
        backend, finder = local_choices(model, Settings.read(Terminal()), flags, base, api_key)
    else:
        backend, finder = _remote_backend(url, api_key, {**flags, "base": base}), None
    if not has_terminal():
        raise InputError("chat needs a terminal. In a script, use `localmla run MODEL PROMPT`.")
    open_app(model, backend, finder, yes, resume=resume)


def has_terminal() -> bool:
    return all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr))


def local_choices(
    model: str | None,
    settings: Settings,
    flags: dict[str, Any],
    base: str | None,
    api_key: str | None = None,
) -> "tuple[Backend, FindServer | None]":
    """Whoever says how the model is to run wants one of their own, and no server's."""
    backend = _local_backend(model, settings, flags, base)
    return backend, None if given(flags) or base else _server_finder(settings, api_key)


def open_app(
    model: str | None,
    backend: "Backend",
    finder: "FindServer | None",
    yes: bool,
    *,
    resume: bool = False,
    system: str = "",
    knobs: "Values | None" = None,
) -> NoReturn:
    gc.disable()  # imports make many objects and no garbage
    from localmla.tui.app import ChatApp
    from localmla.tui.chats.chat import Chat
    from localmla.tui.chats.history import FILE_NAME, History
    from localmla.tui.meter import Meter
    from localmla.tui.session import Session

    gc.freeze()  # or each full collection would hold up a key
    gc.enable()

    with contextlib.closing(History(home() / FILE_NAME)) as history:
        session = Session(backend, history, Meter())
        session.open((resume and history.latest()) or Chat(system=system))
        session.flags = knobs or {}
        app = ChatApp(session, model, finder, agreed_to_download=yes)
        app.run()
    raise typer.Exit(app.return_code or 0)


def _local_backend(
    model: str | None, settings: Settings, flags: dict[str, Any], base: str | None = None
) -> "Backend":
    from localmla.tui.backends.local import LocalBackend

    if model is not None:
        resolve(model)  # a mistyped name is refused before the window opens
    options_for = functools.partial(settings.options, **flags, **NO_SAMPLING_FLAGS)
    options = options_for(model)
    with contextlib.suppress(InputError):  # a mistake that the model's own table overrides
        options = options_for()
    bases = {model: base_folder(base, Terminal())} if model and base else {}
    return LocalBackend(options, options_for, bases)


def _remote_backend(url: str, api_key: str | None, flags: dict[str, Any]) -> "Backend":
    if given(flags):
        raise InputError("With --url, the server decides how the model runs. Leave out the rest.")
    from localmla.tui.backends.remote import RemoteBackend

    return RemoteBackend(url, api_key)


def _server_finder(settings: Settings, api_key: str | None) -> "FindServer | None":
    from localmla.tui.backends.finding import find_server

    try:
        server = settings.values(port=None, api_key=api_key)
    except InputError:  # no server can have started with these settings
        return None
    return functools.partial(find_server, server.get("port", DEFAULT_PORT), server.get("api_key"))
