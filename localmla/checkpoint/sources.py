"""What kind of source a path is. Nothing here needs torch."""

from pathlib import Path
from typing import Literal

from localmla.checkpoint.gguf.file import gguf_files, is_gguf
from localmla.checkpoint.settings import Settings
from localmla.checkpoint.shards import WEIGHT_FILES

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

Kind = Literal["model", "gguf", "adapter"]


def kind_of(path: Path) -> Kind:
    if path.is_file():
        return "gguf" if path.suffix.lower() == ".gguf" or is_gguf(path) else "model"
    if any(any(path.glob(f"{name}*")) for name in WEIGHT_FILES):
        return "model"
    if (path / ADAPTER_CONFIG).is_file():
        return "adapter"
    return "gguf" if gguf_files(path) else "model"


def base_hint(path: Path) -> str | None:
    """The name or folder of the model that an adapter was trained on."""
    if kind_of(path) != "adapter":
        return None
    name = Settings.read(path / ADAPTER_CONFIG).values.get("base_model_name_or_path")
    return name if isinstance(name, str) and name.strip() else None
