"""The models that have a short name."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Listing:
    name: str
    repository: str
    description: str
    download_gb: float
    installed_gb: float


@functools.cache
def catalogue() -> dict[str, Listing]:
    table = tomllib.loads(Path(__file__).with_name("models.toml").read_text("utf-8"))
    return {name: Listing(name, **fields) for name, fields in table.items()}
