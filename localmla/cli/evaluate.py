"""`eval`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from localmla.checkpoint.manifest import Manifest, read_manifest, record_quality
from localmla.cli.common import (
    Base,
    Device,
    InstalledModel,
    Json,
    Threads,
    Yes,
    approver,
    print_json,
)
from localmla.cli.completion import any_model
from localmla.cli.settings import Settings
from localmla.files import expanded, sha256
from localmla.quant.corpus import read_documents
from localmla.store import install
from localmla.store.bases import base_folder
from localmla.store.home import Slot
from localmla.store.names import held_source, resolve_source
from localmla.store.runnable import Runnable, manifest_folder
from localmla.tui.terminal import Terminal, write_table


def evaluate(
    model: InstalledModel,
    against: Annotated[
        str,
        typer.Option(
            help="The original: a name, an org/name, a folder or a GGUF file.",
            autocompletion=any_model,
        ),
    ],
    text: Annotated[Path, typer.Option(help="Plain text, or JSON Lines of text or messages.")],
    device: Device = None,
    threads: Threads = None,
    base: Base = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Measure how far a model's predictions are from its original's."""
    terminal, text = Terminal(), expanded(text)
    options = Settings.read(terminal).options(model, device=device, threads=threads)
    read_documents(text)  # refuses a bad file before any download
    lent = None if base is None else base_folder(base, terminal)
    measured = install.installed(model).on_base(lent)
    original = install.original_folder(against, terminal, approver(terminal, yes))
    source = resolve_source(against)
    folder = None if measured.held else manifest_folder(measured.path)  # never another app's
    manifest = read_manifest(folder) if folder else None
    if manifest and _is_another_revision(source, original, manifest):
        terminal.notice("The model was made from another revision than this original's.")

    from localmla.quant.evaluation import evaluate_model

    is_same = original == measured.path
    reference = measured if is_same else Runnable.at(held_source(against) or original)
    models = measured.open(terminal), reference.open(terminal)
    quality = evaluate_model(*models, text, options.device, terminal, options.threads)
    result = {
        "against": source.name if isinstance(source, Slot) else None,
        "text_sha256": sha256(text),
        **quality._asdict(),
    }
    if as_json:
        print_json(result)
    else:
        write_table(("Measure", "Value"), _rows(result))
    if folder:
        try:
            record_quality(folder, result)
        except OSError as error:
            terminal.notice(f"The result is not recorded in {folder}: {error.strerror}.")


def _is_another_revision(source: Path | Slot, original: Path, manifest: Manifest) -> bool:
    """A kept original's folder is named by its revision."""
    if isinstance(source, Path) or source.scheme or not manifest.source or manifest.gguf:
        return False
    same_repository = source.repository.lower() == manifest.source.lower()
    return same_repository and manifest.revision != original.name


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
