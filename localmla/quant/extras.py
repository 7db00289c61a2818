"""The files beside the weights: config, tokenizer, licence and model card. None names a path."""

import itertools
import json
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from localmla.chat.files import CHAT_FILES
from localmla.checkpoint.gguf.file import open_gguf
from localmla.checkpoint.manifest import MANIFEST, MODEL_CARD, Manifest
from localmla.checkpoint.settings import Settings
from localmla.quant.summary import formats_by_kind

LICENCE_FILE = re.compile(
    r"(licen[cs]e|copying|notice|use_policy|model_licen[cs]e)[\w. -]{0,80}", re.IGNORECASE
)
_CARD_HEAD_BYTES = 2**16
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)---", re.DOTALL)
_LICENCE_LINE = re.compile(
    r"^(license(?:_name|_link)?) *:(?: *\n(?: *- +| +)|[ \t]*\[?)[\"']?"
    r"(https?://[\w./%#=?&~+-]+|\w[\w.+ -]*)",
    re.MULTILINE | re.IGNORECASE,
)
# transformers notes where it loaded things from, under keys like these.
_PATH_KEY = re.compile(r"_?name_or_path|.*_(file|path|dir)")


def write_json(path: Path, document: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", "utf-8")


def write_config(original: Mapping[str, Any], quantization: Mapping[str, Any], out: Path) -> None:
    config = _without_paths(original)
    config.pop("auto_map", None)  # it points at code, which is not copied
    config.pop("quantization_config", None)
    if quantization:
        config["quantization_config"] = quantization
    write_json(out / "config.json", config)


def _without_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in values.items()
        if not (isinstance(value, str) and _PATH_KEY.fullmatch(key))
    }


def copy_chat_files(tokenizer_folder: Path, model_folder: Path, out: Path) -> None:
    if tokenizer_folder.is_file():  # a GGUF file that has no base
        from localmla.chat.gguf.export import write_chat_files  # it imports the tokenizers library

        write_chat_files(tokenizer_folder, out)
        return
    for name in CHAT_FILES:
        path = (model_folder if name == "generation_config.json" else tokenizer_folder) / name
        if not path.is_file():
            continue
        shutil.copyfile(path, out / name)
        if name.endswith("_config.json"):
            values = Settings.read(path).values
            if (clean := _without_paths(values)) != values:
                write_json(out / name, clean)


def copy_licences(folders: Iterable[Path], out: Path) -> None:
    """An adapter and its base may each have one by the same name, and both apply."""
    taken: dict[str, bytes] = {}
    listings = (sorted(folder.iterdir()) for folder in folders if folder.is_dir())
    for path in itertools.chain.from_iterable(listings):
        if path.is_file() and LICENCE_FILE.fullmatch(path.name):
            text = path.read_bytes()
            name = path.name if taken.setdefault(path.name, text) == text else f"{path.name}.base"
            (out / name).write_bytes(text)


def licence_terms(folders: Iterable[Path]) -> dict[str, str]:
    """The `license` keys of the first model card, or GGUF file, that has any."""
    for folder in folders:
        if lines := _LICENCE_LINE.findall(_front_matter(folder)):
            return {key.lower(): value.strip() for key, value in lines}
    return {}


def _front_matter(folder: Path) -> str:
    """llama.cpp's converter copies a card's licence into the GGUF file."""
    if folder.is_file():
        values = open_gguf(folder).header.metadata.values
        keys = ("license", "license_name", "license_link")
        stated = {key: values.get(f"general.{key.replace('_', '.')}") for key in keys}
        return "\n".join(f"{key}: {value}"[:500] for key, value in stated.items() if value)
    if not (card := folder / MODEL_CARD).is_file():
        return ""
    with card.open(encoding="utf-8-sig", errors="replace") as file:
        front = _FRONT_MATTER.match(file.read(_CARD_HEAD_BYTES))
    return front[1] if front else ""


def model_card(manifest: Manifest, family: str, terms: Mapping[str, str]) -> str:
    front = dict(terms)
    if manifest.source:
        front |= {"base_model": manifest.source, "base_model_relation": "quantized"}
    origin = f"`{manifest.source}` at revision `{manifest.revision}`"
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in front.items()),
        "tags: [localmla]",
        "---",
        "",
        f"# {manifest.source or f'A {family} model'} in {manifest.recipe}",
        "",
        f"localmla made this from {origin if manifest.source else 'local files'}"
        + (f", with `{manifest.base}` as the base." if manifest.base else ".")
        + f" It has {manifest.bits_per_weight} bits per weight.",
        "The licence of the original applies"
        + (f": {manifest.licence}." if manifest.licence else "."),
        "",
        "| Tensors | Format |",
        "|---|---|",
        *(f"| {kind} | {shown} |" for kind, shown in formats_by_kind(manifest).items()),
        "",
        "```sh",
        "localmla pull THIS_FOLDER_OR_REPOSITORY --name mine",
        'localmla run mine "Hello"',
        "```",
        "",
        f"`{MANIFEST}` has the recipe, the checksums and any measured quality. `localmla show` "
        "prints it.",
    ]
    return "\n".join(lines) + "\n"
