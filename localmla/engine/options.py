"""How a model is to be run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from localmla.engine.request import Sampling, check_whole
from localmla.errors import InputError
from localmla.sizes import parse_size
from localmla.spelling import suggestion

MAX_THREADS = 1024
MAX_SEQUENCES = 64
CHOICES = {
    "device": ("auto", "cpu", "cuda"),
    "kv_cache": ("auto", "fp8"),
    "speculate": ("auto", "off", "lookup", "mtp"),
    "placement": ("adaptive", "fixed"),
}


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    threads: int | None = None
    vram: str | int | None = None  # a size as people type it, or bytes
    context: int | None = None
    kv_cache: str = "auto"
    max_sequences: int = 1
    ram: str | int | None = None
    shares_context: bool = False  # whether all sequences together hold one context, or each its own
    speculate: str = "auto"
    sampling: Mapping[str, float] = field(default_factory=dict)  # over the checkpoint's defaults
    # For measuring:
    experts_in_vram: float | None = None
    pcie_share: float | None = None
    placement: str = "adaptive"
    keeps_history: bool = True  # of which experts were used

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            object.__setattr__(self, name, value := str(getattr(self, name)).strip().lower())
            if value not in choices:
                raise InputError(
                    f"{name} is {value!r}. {suggestion(value, choices)}Choose one of "
                    f"{', '.join(choices)}."
                )
        for name in ("threads", "context"):
            if (value := getattr(self, name)) is not None:
                check_whole(name, value, 1)
        if (self.threads or 1) > MAX_THREADS:
            raise InputError(f"threads is {self.threads}. Choose at most {MAX_THREADS}.")
        for name in ("experts_in_vram", "pcie_share"):
            if (value := getattr(self, name)) is not None and not 0 <= value <= 1:
                raise InputError(f"{name} is {value}. Choose a number from 0 to 1.")
        for name in ("vram", "ram"):
            self.size(name, 1)
        Sampling(**self.sampling)  # type: ignore[arg-type]

    def size(self, name: str, whole_bytes: int) -> int | None:
        """`vram` or `ram` in bytes."""
        value: str | int | None = getattr(self, name)
        if isinstance(value, str):
            return parse_size(value, whole_bytes)
        if value is not None:
            check_whole(name, value, 1)
        return value
