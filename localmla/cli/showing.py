"""`show` and `verify`."""

import json
import sys
from pathlib import Path
from typing import Any

from localmla.cli.common import InstalledModel, Json, print_json
from localmla.errors import ModelError
from localmla.files import folder_bytes
from localmla.quant.extras import LICENCE_FILE
from localmla.quant.summary import formats_by_kind
from localmla.sizes import show_file_size
from localmla.store.install import installed_folder
from localmla.store.shared import in_words, manifest_of, problems_in
from localmla.tui.terminal import Terminal, write, write_table

_MEASURES = {
    "kl_mean": ("Mean KL", ".4g"),
    "kl_p99": ("99th-percentile KL", ".4g"),
    "top_token_agreement": ("Same top token", ".1%"),
    "perplexity": ("Perplexity", ".4g"),
    "original_perplexity": ("The original's", ".4g"),
    "tokens": ("Tokens measured", ","),
}


def show(model: InstalledModel, as_json: Json = False) -> None:
    """Show a model's recipe, source, licence and measured quality."""
    document = describe(model, installed_folder(model))
    if as_json:
        print_json(document)
    else:
        write_table(("", ""), [*_origin_rows(document), *size_rows(document), *_quality(document)])


def verify(model: InstalledModel, as_json: Json = False) -> None:
    """Check a model's files against their checksums."""
    folder = installed_folder(model)
    problems = problems_in(folder, Terminal())
    if as_json:
        print_json({"name": model, "path": str(folder), "ok": not problems, "problems": problems})
    if set(problems.values()) == {"added"}:
        raise ModelError(
            f"{model} is not as it was made: {in_words(problems)}, and would be read. Delete "
            f"that from {folder}, unless it is meant."
        )
    if problems:
        raise ModelError(
            f"{model} is damaged: {in_words(problems)}. Remove it (`localmla rm`, if it is "
            "installed), and pull or quantize it again."
        )
    if not as_json:
        write(f"{model} is intact: its files match their checksums.\n")


def describe(name: str, folder: Path) -> dict[str, Any]:
    manifest = manifest_of(folder)
    errors = manifest.largest_errors.items()
    return {
        "name": name,
        "path": str(folder),
        "size_bytes": folder_bytes(folder),
        "scheme": manifest.recipe,
        "recipe": manifest.settings,
        "kept_values": manifest.kept_values,
        "formats": formats_by_kind(manifest),
        "source": manifest.source,
        "revision": manifest.revision,
        "base": manifest.base,
        "licence": manifest.licence,
        "licence_files": [name for name in manifest.sha256 if LICENCE_FILE.fullmatch(name)],
        "bits_per_weight": manifest.bits_per_weight,
        "largest_errors": [{"tensor": tensor, "error": error} for tensor, error in errors],
        "quality": manifest.quality,
    }


def size_rows(model: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [("Bits per weight", f"{model['bits_per_weight']}")] if model["bits_per_weight"] else []
    for rank, worst in enumerate(model["largest_errors"]):
        rows.append(("" if rank else "Largest errors", f"{worst['error']:.2%}  {worst['tensor']}"))
    return rows


def _origin_rows(model: dict[str, Any]) -> list[tuple[str, str]]:
    settings, source = model["recipe"], model["source"]
    rules = settings.get("rule")
    licences = [model["licence"], *(f"see {name}" for name in model["licence_files"])]
    rows = {
        "Model": model["name"],
        "Folder": model["path"],
        "Source": f"{source} at {model['revision']}" if source else "local files",
        "Base": model["base"],
        "Licence": "; ".join(filter(None, licences)) or "the source states none",
        "Recipe": model["scheme"] + (", with the source's own values" * model["kept_values"]),
        "Rules": rules and json.dumps(rules),
        "Calibration": _calibration(settings.get("calibration")),
        **model["formats"],
        "Size": show_file_size(model["size_bytes"]),
    }
    return [(title, value) for title, value in rows.items() if value]


def _calibration(settings: Any) -> str | None:
    if not isinstance(settings, dict):
        return None
    checksum = settings.get("data_sha256")
    return "GPTQ, on " + (f"a file with SHA-256 {checksum}" if checksum else "the model's own text")


def _quality(model: dict[str, Any]) -> list[tuple[str, str]]:
    if not (quality := model["quality"]):
        return [("Quality", "not measured; see `localmla eval`")]
    return [("Quality", f"against {quality.get('against') or 'a local original'}")] + [
        (title, format(quality[key], spec))
        for key, (title, spec) in _MEASURES.items()
        if isinstance(quality.get(key), int | float) and abs(quality[key]) < sys.float_info.max
    ]
