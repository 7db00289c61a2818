"""The `localmla` command."""

import gc
import os
import sys
from typing import Annotated

import typer

from localmla.cli import (
    bench,
    cache,
    chat,
    doctor,
    evaluate,
    export,
    handover,
    making,
    models,
    plan,
    run,
    running,
    serve,
    showing,
)
from localmla.cli.completion import mend_zsh_script
from localmla.cli.launch import command as launch
from localmla.errors import LocalmlaError
from localmla.platform.streams import mend_standard_streams
from localmla.tui.terminal import Terminal

# At Python's default, importing torch and opening a model spend a third of a second collecting.
_OBJECTS_PER_COLLECTION = 20_000

app = typer.Typer(
    help="Run large mixture-of-experts and latent-attention models on this computer.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("localmla", version("localmla"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


app.command()(chat.chat)
app.command()(run.run)
app.command(cls=handover.PassingOn)(serve.serve)
app.command(cls=launch.WithOwnArguments)(launch.launch)
app.command()(running.ps)
app.command()(running.stop)
app.command()(making.pull)
app.command()(making.quantize)
app.command()(export.export)
app.command("list")(models.list_models)
app.command()(showing.show)
app.command()(showing.verify)
app.command("eval")(evaluate.evaluate)
app.command("rm")(models.remove)
app.command()(cache.cache)
app.command()(plan.plan)
app.command()(bench.bench)
app.command()(doctor.doctor)


def main() -> None:
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    mend_standard_streams()
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    mend_zsh_script()
    try:
        app(_spelt_out(sys.argv[1:]), prog_name="localmla")
    except LocalmlaError as error:
        _fail(str(error))
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        _fail(f"{place}{error.strerror or error}. Check the path, its permissions and the disk.")
    except MemoryError:
        _fail("The RAM ran out. Close other programs, or choose a shorter --context.")


def _spelt_out(words: list[str]) -> list[str]:
    """`help run` is `run --help`, and `version` is `--version`."""
    return [*words[1:], f"--{words[0]}"] if words[:1] in (["help"], ["version"]) else words


def _fail(message: str) -> None:
    Terminal().notice(f"Error: {message}")
    sys.exit(1)
