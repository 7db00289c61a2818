"""What is to be quantized, and how. Nothing here needs torch."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.inventory import Inventory
from localmla.checkpoint.manifest import Manifest
from localmla.errors import InputError
from localmla.files import sha256
from localmla.quant.recipe import Recipe

if TYPE_CHECKING:
    from localmla.checkpoint.reader import Checkpoint


@dataclass(frozen=True)
class Wanted:
    recipe: Recipe = field(default_factory=Recipe)
    calibrate: bool = False
    calibration_data: Path | None = None

    @property
    def is_default(self) -> bool:
        return self == Wanted()

    def name(self, scheme: str | None = None) -> str:
        return (scheme or self.recipe.name) + ("-calibrated" if self.calibrate else "")

    @cached_property
    def settings(self) -> dict[str, Any]:
        """For the manifest. Of a calibration file it tells only the checksum."""
        if not self.calibrate:
            return self.recipe.settings
        data = sha256(self.calibration_data) if self.calibration_data else None
        return {**self.recipe.settings, "calibration": {"data_sha256": data}}

    def is_met_by(self, manifest: Manifest) -> bool:
        if manifest.kept_values and self.recipe.scheme:
            return False
        return self.settings == (manifest.settings or Recipe().settings)

    def check(self, architecture: Architecture) -> None:
        self.recipe.check(architecture)
        formats = (self.recipe.format(architecture, entry) for entry in Inventory(architecture))
        if self.calibrate and not any(format.element == "int4" for format in formats):
            raise InputError(
                f"--calibrate improves int4 weights, and {self.recipe.name} has none. Drop "
                "--calibrate, or choose --scheme int4."
            )


class Feed:
    """Supplies the files of a source as the work reaches them. This one has them all already."""

    @contextlib.contextmanager
    def supplying(self, files: Sequence[str]) -> Iterator[None]:
        """They will be waited for in this order."""
        yield

    def wait_for(self, file: str) -> None:
        pass

    def release(self, file: str) -> None:
        """Whatever was made from it is safely on disk."""


@dataclass(frozen=True)
class Source:
    checkpoint: "Checkpoint"
    identity: str  # changes whenever the weights may have
    feed: Feed = field(default_factory=Feed)
    repository: str | None = None
    revision: str | None = None
    base: str | None = None
    own_folder: Path | None = None  # an adapter's or GGUF repository's, for its licence
