"""The command."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
from typing import Annotated, Any
from urllib.parse import quote

import typer
from typer.core import TyperCommand

from localmla.cli import common
from localmla.cli.client import ApiKey, Client, RefusedError
from localmla.cli.completion import any_model, installed_models, one_of
from localmla.cli.launch.agents import AGENTS, Served, Start
from localmla.cli.serve import DEFAULT_PORT
from localmla.cli.settings import Settings, given
from localmla.errors import InputError, LocalmlaError, ResourceError
from localmla.spelling import choose
from localmla.store.install import runnable
from localmla.tui.backends.backend import can_chat
from localmla.tui.terminal import Terminal

_ROOMY_CONTEXT = 32768  # an agent's own instructions and tools may take half of this
_ANOTHER = "Add --port 0 for a server of its own."
_OWN_ARGUMENTS = "localmla.launch.arguments"


class WithOwnArguments(TyperCommand):
    """What follows `--` is the agent's, and never MODEL."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta[_OWN_ARGUMENTS] = args[cut + 1 :]
        return super().parse_args(ctx, args[:cut])


def launch(
    ctx: typer.Context,
    agent: Annotated[
        str,
        typer.Argument(
            help="codex, claude or opencode. Its own arguments go last, after --.",
            autocompletion=one_of(AGENTS),
        ),
    ],
    model: Annotated[
        str | None,
        typer.Argument(help="Default: the server's, or the only one.", autocompletion=any_model),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help=f"Default: {DEFAULT_PORT}. 0 is any free one."),
    ] = None,
    api_key: ApiKey = None,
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
    """Start a coding agent on a local model, and the port if it is not running."""
    from localmla.cli.launch.shared_server import using_port

    name, terminal = choose(agent, AGENTS, "The agent"), Terminal()
    if (program := shutil.which(name)) is None:
        raise InputError(
            f"{name} is not on the PATH. Install it: npm install --global {AGENTS[name].package}"
        )
    common.check_base(model, base)
    settings = Settings.read(terminal)
    memory = {"vram": vram, "ram": ram, "context": context, "kv_cache": kv_cache}
    flags = given({"device": device, "threads": threads, "speculate": speculate, **memory})
    client = Client.of(settings, port, api_key)
    client = client._replace(port=client.port or _free_port(client.host))
    with using_port(client.port):
        if not client.is_running():
            model = model or _only_model()
            settings.options(model, **flags)  # a mistake is refused before a download
            runnable(model, terminal, common.approver(terminal, yes), base)
            served = _on_own_server(client, model, given({**flags, "base": base}), terminal)
        elif flags or base:
            raise InputError(f"The server at {client.url} decides how its models run. {_ANOTHER}")
        else:
            served = _loaded(client, _name_at(client, model, terminal, yes), terminal)
        if served.context < _ROOMY_CONTEXT:
            terminal.notice(
                f"The context holds {served.context} tokens, which is little for {name}. Try "
                "--context 32k, with --kv-cache fp8 if memory is short."
            )
        start = AGENTS[name].start(program, served, ctx.meta[_OWN_ARGUMENTS])
        raise typer.Exit(_run(program, start, client.host))


def _free_port(host: str) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as probe:
        return int(probe.getsockname()[1])


def _only_model() -> str:
    if len(names := list(filter(can_chat, installed_models()))) != 1:
        choice = f"Choose from {', '.join(names)}" if names else "`localmla list` has them"
        raise InputError(f"Name a model after the agent. {choice}.")
    return names[0]


def _on_own_server(client: Client, model: str, flags: dict[str, Any], terminal: Terminal) -> Served:
    from localmla.cli.launch.shared_server import failure, log_path, start_server
    from localmla.server.names import Model

    terminal.aside(f"Starting a server at {client.url}. Its log is {log_path(client.port)}.\n")
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    server = start_server(client, [*words, "--", model])
    try:
        return _loaded(client, Model.named_by_owner(model).name, terminal)
    except LocalmlaError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(3)  # it ends if its model cannot load, and its log has the cause
            raise failure(client.port) from None
        raise


def _name_at(client: Client, model: str | None, terminal: Terminal, yes: bool) -> str:
    """That by which a running server knows the model, which is pulled if need be."""
    from localmla.server.names import Model

    def known(name: str) -> str | None:
        try:
            return str(_card(client, name)["id"])
        except RefusedError as error:
            if error.status not in (400, 404):
                raise
        return None

    if model is None:
        cards = client.ask("/v1/models")["data"]
        loaded = (str(card["id"]) for card in cards if card.get("max_model_len"))
        return known("") or next(filter(can_chat, loaded), None) or _only_model()
    if not (name := known(model)):
        runnable(model, terminal, common.approver(terminal, yes))
        name = known(Model.named_by_owner(model).name)
    if not name:
        raise ResourceError(f"The server at {client.url} does not have {model}. {_ANOTHER}")
    return name


def _loaded(client: Client, name: str, terminal: Terminal) -> Served:
    """The context is known only once the model is loaded, which any chat brings about."""
    terminal.aside(f"Waiting for {name}.\n")
    trial = {"model": name, "messages": [{"role": "user", "content": "."}]}
    client.ask("/v1/messages/count_tokens", trial, patience_s=None)
    if not (context := _card(client, name)["max_model_len"]):
        raise ResourceError(f"The server at {client.url} has unloaded {name} at once. {_ANOTHER}")
    return Served(client.url, client.key or "none", name, context)


def _card(client: Client, name: str) -> Any:
    """With no name, that of the server's own choice."""
    return client.ask(f"/v1/models/{quote(name, safe='')}")


def _run(program: str, start: Start, host: str) -> int:
    """Returns the agent's exit status, as a shell would give it."""
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    direct = direct if direct == "*" else ",".join(filter(None, (direct, host)))
    variables = {**os.environ, "NO_PROXY": direct, "no_proxy": direct, **start.variables}
    agent = subprocess.Popen([program, *start.arguments], env=variables)
    # The terminal sends Ctrl-C to both, and what it means is up to the agent.
    handlers = dict.fromkeys((signal.SIGINT, signal.SIGQUIT), lambda number, frame: None)
    handlers[signal.SIGTERM] = lambda number, frame: agent.terminate()
    former = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        status = agent.wait()
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)
    return 128 - status if status < 0 else status
