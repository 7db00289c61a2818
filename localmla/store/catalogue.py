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
    ready_quantized: str | None = None  # a repository that is the smaller download
    ready_gb: float = 0


@functools.cache
def catalogue() -> dict[str, Listing]:
    table = tomllib.loads(Path(__file__).with_name("models.toml").read_text("utf-8"))
    return {name: Listing(name, **fields) for name, fields in table.items()}


def listing_of(repository: str) -> Listing | None:
    wanted = repository.lower()
    return next((item for item in catalogue().values() if item.repository.lower() == wanted), None)
