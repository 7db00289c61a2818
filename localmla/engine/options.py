"""How a model is to be run."""

from dataclasses import dataclass

from localmla.engine.request import check_whole
from localmla.errors import InputError
from localmla.sizes import parse_size

MAX_THREADS = 1024
MAX_LANES = 64
DEVICES = ("auto", "cpu", "cuda")
KV_CACHES = ("auto", "fp8")


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    threads: int | None = None
    vram: str | int | None = None  # a size as people type it, or bytes
    context: int | None = None
    kv_cache: str = "auto"
    lanes: int = 1

    def __post_init__(self) -> None:
        for name, choices in (("device", DEVICES), ("kv_cache", KV_CACHES)):
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} is {value!r}. Choose one of {', '.join(choices)}.")
        for name in ("threads", "context"):
            if (value := getattr(self, name)) is not None:
                check_whole(name, value, 1)
        if (self.threads or 1) > MAX_THREADS:
            raise InputError(f"threads is {self.threads}. Choose at most {MAX_THREADS}.")
        self.vram_bytes(1)

    def vram_bytes(self, card_bytes: int) -> int | None:
        if isinstance(self.vram, str):
            return parse_size(self.vram, card_bytes)
        if self.vram is not None:
            check_whole("vram", self.vram, 1)
        return self.vram
