"""`localmla.json`: the mark of a finished, quantized model."""

import dataclasses
import json
from pathlib import Path

from localmla.checkpoint.settings import Settings
from localmla.errors import ModelError

MANIFEST = "localmla.json"
FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Manifest:
    recipe: str
    source: str | None  # the hub repository; a local folder's path is not recorded
    revision: str | None
    sha256: dict[str, str]  # by file name

    def write(self, folder: Path) -> None:
        document = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        (folder / MANIFEST).write_text(json.dumps(document, indent=2) + "\n", "utf-8")


def read_manifest(folder: Path) -> Manifest | None:
    if not (folder / MANIFEST).exists():
        return None
    settings = Settings.read(folder / MANIFEST)
    if (version := settings.whole("format_version")) > FORMAT_VERSION:
        raise ModelError(
            f"{folder} is stored in format {version}, and this localmla reads up to "
            f"{FORMAT_VERSION}. Upgrade localmla."
        )
    return Manifest(
        recipe=str(settings.values.get("recipe")),
        source=settings.values.get("source"),
        revision=settings.values.get("revision"),
        sha256=dict(settings.section("sha256").values),
    )
