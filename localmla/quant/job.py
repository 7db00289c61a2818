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
from localmla.checkpoint.shards import Span
from localmla.errors import InputError, ResourceError
from localmla.files import sha256
from localmla.quant.recipe import FITTED, Recipe

if TYPE_CHECKING:
    from localmla.checkpoint.reader import Checkpoint

BUILT_IN = "built_in_sha256"  # under a manifest's `calibration`, if that was on the built-in text
_SIZE = "size_bytes"


@dataclass(frozen=True)
class Wanted:
    """With neither `calibrate` nor `data_free`, MLPs are fitted to the built-in text."""

    recipe: Recipe = field(default_factory=Recipe)
    calibrate: bool = False
    calibration_data: Path | None = None
    data_free: bool = False
    size_bytes: int | None = None  # the recipe is then chosen to fill them, once the model is known
    fits: bool = False  # whether that size is what this machine holds, if the default is larger
    threads: int | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.size_bytes and self.fits:
            raise InputError("--size cannot go with --fit. Leave one out.")
        if self.calibrate and self.data_free:
            raise InputError(
                "--no-calibrate cannot go with --calibration-data, or with a name that ends in "
                "-calibrated. Leave one out."
            )

    @property
    def is_default(self) -> bool:
        """Whether it asks for no change to a model that is quantized already."""
        return self == Wanted(data_free=self.data_free)

    def name(self, scheme: str | None = None) -> str:
        return (scheme or self.recipe.name) + ("-calibrated" if self.calibrate else "")

    @cached_property
    def settings(self) -> dict[str, Any]:
        """For the manifest. Of a calibration file it tells only the checksum."""
        settings = self.recipe.settings | ({_SIZE: self.size_bytes} if self.size_bytes else {})
        if not self.calibrate:
            return settings
        data = sha256(self.calibration_data) if self.calibration_data else None
        return {**settings, "calibration": {"data_sha256": data}}

    def is_met_by(self, manifest: Manifest) -> bool:
        if self.fits or (manifest.kept_values and self.recipe.scheme):
            return False
        settings = dict(manifest.settings or Recipe().settings)
        calibration = settings.get("calibration")
        if isinstance(calibration, dict) and BUILT_IN in calibration and not self.data_free:
            del settings["calibration"]
        if self.size_bytes:
            return all(
                self.settings.get(key) == settings.get(key) for key in (_SIZE, "calibration")
            )
        return self.settings == settings

    def check(self, architecture: Architecture) -> None:
        self.recipe.check(architecture)
        formats = (self.recipe.format(architecture, entry) for entry in Inventory(architecture))
        if self.calibrate and not any(format.element in FITTED for format in formats):
            raise InputError(
                f"--calibrate improves int4, int3 and int2 weights, and {self.recipe.name} has "
                "none. Drop --calibrate, or choose --scheme int4."
            )


Batch = Sequence[frozenset[Span]]  # for each of some matrices, the bytes that it is read from


def main_span(spans: frozenset[Span]) -> Span:
    """Where a matrix's weights lie, as against its scales."""
    return max(spans, key=lambda span: (span.nbytes, span), default=Span(""))


class CorruptFile(Exception):
    """A file of the source has arrived damaged, so what was made from it must be made again."""

    def __init__(self, file: str) -> None:
        super().__init__(file)
        self.file = file


def damaged_twice(file: str) -> ResourceError:
    return ResourceError(
        f"{file} arrived damaged twice, and is removed. Check any proxy or mirror, and run the "
        "command again."
    )


class Feed:
    """Supplies the bytes of a source as the work reaches them. This one has them all already.

    A read waits for its bytes. It, `release` and `confirm` may raise `CorruptFile`.
    """

    @contextlib.contextmanager
    def supplying(self, batches: Sequence[Batch], checks: dict[str, Any]) -> Iterator[None]:
        """The batches will be read in this order. `checks` are an earlier run's."""
        yield

    def checks(self) -> dict[str, Any]:
        """How far the bytes that were read have been checked, as JSON for the journal."""
        return {}

    def release(self, batch: int) -> None:
        """Whatever was made from that batch is safely on disk."""

    def confirm(self) -> None:
        """Returns once every file that was read from is known to be sound."""

    def discard(self, file: str) -> None:
        """Deletes what has arrived of a corrupt file."""

    def spare_bytes(self, out: Path) -> int:
        """What it holds on the disk of `out`, and frees as the result grows."""
        return 0


@dataclass(frozen=True)
class Source:
    checkpoint: "Checkpoint"
    identity: str  # changes whenever the weights may have
    feed: Feed = field(default_factory=Feed)
    repository: str | None = None
    revision: str | None = None
    base: str | None = None
    own_folder: Path | None = None  # an adapter's or GGUF repository's, for its licence
