"""`serve --engine`: the same port, answered by vLLM or SGLang."""

from typing import TYPE_CHECKING, Any, NoReturn

import typer
from typer.core import TyperCommand

from localmla.cli import common
from localmla.errors import InputError
from localmla.store.exports import kept_export
from localmla.store.install import runnable
from localmla.tui.terminal import Terminal

if TYPE_CHECKING:
    from localmla.server.access import Access

_CARRIED_OVER = (
    "model",
    "host",
    "port",
    "api_key",
    "context",
    "engine",
    "tensor_parallel",
    "yes",
    "base",
)


class PassingOn(TyperCommand):
    """With `--engine`, the arguments that localmla does not know are the engine's."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        handing_over = any(word.partition("=")[0] == "--engine" for word in args)
        ctx.ignore_unknown_options = ctx.allow_extra_args = handing_over
        return super().parse_args(ctx, args)


def hand_over(
    ctx: typer.Context,
    address: tuple[str, int],
    access: "Access",
    context: int | None,
    terminal: Terminal,
) -> NoReturn:
    from localmla.server.engines import Handover
    from localmla.server.listener import listen
    from localmla.server.names import Model

    model, engine = ctx.params["model"], ctx.params["engine"].strip().lower()
    if model is None or model.startswith("-"):
        raise InputError("--engine needs a model, before any of the engine's arguments.")
    for name in sorted(ctx.params.keys() - _CARRIED_OVER):
        if getattr(ctx.get_parameter_source(name), "name", None) == "COMMANDLINE":
            raise InputError(
                f"--{name.replace('_', '-')} is for localmla's own engine. Leave it out, or pass "
                "the other engine's flag after `--`."
            )
    handover = Handover(engine, ctx.params["tensor_parallel"], context, ctx.args, access.key)
    with listen(*address, access) as listener:
        approve = common.approver(terminal, ctx.params["yes"])
        source = runnable(model, terminal, approve, ctx.params["base"])
        name = Model.named_by_owner(model).name
        handover.start(kept_export(source, terminal), name, listener, terminal)
