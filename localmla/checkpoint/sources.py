"""What kind of source a path is, and what model. Nothing here needs torch."""

from pathlib import Path
from typing import Literal

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.gguf.config import read_gguf_config
from localmla.checkpoint.gguf.file import gguf_files, is_gguf, open_gguf
from localmla.checkpoint.gguf.places import as_stored
from localmla.checkpoint.multimodal import text_config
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
    has_own_weights = (path / "config.json").is_file() and any(path.glob("*.safetensors"))
    return "gguf" if gguf_files(path) and not has_own_weights else "model"


def read_config(path: Path) -> Settings:
    """The config of the text model in a folder or a GGUF file."""
    if kind_of(path) == "gguf":
        return read_gguf_config(open_gguf(path))
    return text_config(Settings.read(path / "config.json"))


def read_architecture(path: Path) -> Architecture:
    architecture = parse_architecture(read_config(path))
    is_gguf = kind_of(path) == "gguf"
    return as_stored(architecture, open_gguf(path).header) if is_gguf else architecture


def base_hint(path: Path) -> str | None:
    """The name or folder of the model that an adapter was trained on."""
    if kind_of(path) != "adapter":
        return None
    name = Settings.read(path / ADAPTER_CONFIG).values.get("base_model_name_or_path")
    return name if isinstance(name, str) and name.strip() else None
