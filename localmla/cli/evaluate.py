"""`eval`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from localmla.checkpoint.manifest import read_manifest, record_quality
from localmla.cli.common import Device, Json, Yes, approver, print_json
from localmla.engine.options import Options
from localmla.files import sha256
from localmla.quant.corpus import read_documents
from localmla.store import install
from localmla.store.home import Slot
from localmla.store.names import resolve
from localmla.tui.terminal import Terminal, write_table


def evaluate(
    model: Annotated[str, typer.Argument(help="An installed name[:scheme] or a folder.")],
    against: Annotated[str, typer.Option(help="The original: a name, an org/name or a folder.")],
    text: Annotated[Path, typer.Option(help="Plain text, or JSON Lines of text or messages.")],
    device: Device = "auto",
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Measure how far a model's predictions are from its original's."""
    terminal, options, text = Terminal(), Options(device), text.expanduser()
    read_documents(text)  # refuses a bad file before any download
    folder = install.installed_folder(model)
    original = install.original_folder(against, terminal, approver(terminal, yes))

    from localmla.quant.evaluation import evaluate_folder

    quality = evaluate_folder(folder, original, text, options.device, terminal)
    source = resolve(against)
    result = {
        "against": source.name if isinstance(source, Slot) else None,
        "text_sha256": sha256(text),
        **quality._asdict(),
    }
    if as_json:
        print_json(result)
    else:
        write_table(("Measure", "Value"), _rows(result))
    if read_manifest(folder):
        try:
            record_quality(folder, result)
        except OSError as error:
            terminal.notice(f"The result is not recorded in {folder}: {error.strerror}.")


def _rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    return [
        ("Mean KL divergence", f"{result['kl_mean']:.4g}"),
        ("99th percentile", f"{result['kl_p99']:.4g}"),
        ("Same top token", f"{result['top_token_agreement']:.1%}"),
        ("Perplexity", f"{result['perplexity']:.4g}"),
        ("The original's", f"{result['original_perplexity']:.4g}"),
        ("Tokens", f"{result['tokens']:,}"),
        ("Kernels", result["kernels"]),
    ]
