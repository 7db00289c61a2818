"""Where a model's tokenizer, templates, end tokens and sampling defaults come from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from localmla.chat.files import VOCABULARIES
from localmla.chat.markups.dsml_templates import TEMPLATES
from localmla.chat.template import named_tokens, read_templates
from localmla.chat.tokenizer import Tokenizer, open_tokenizer
from localmla.checkpoint.settings import Settings
from localmla.checkpoint.sources import kind_of, read_config


class ChatSource(Protocol):
    names: dict[str, str]  # such as `bos_token`
    adds_bos: bool
    template_fix: str  # what to do about a template that is not valid

    @property
    def tokenizer(self) -> Tokenizer: ...

    def templates(self) -> Mapping[str, str]:
        """By name. It is an error if there is none."""

    def end_tokens(self) -> frozenset[int]: ...

    def generation_config(self) -> Settings: ...


def open_chat_source(path: Path) -> ChatSource:
    """`path` is a folder with a tokenizer's files, or a GGUF model."""
    if kind_of(path) != "gguf" or any((path / name).is_file() for name in VOCABULARIES):
        return _FolderSource(path)
    from localmla.chat.gguf.source import GgufSource  # it imports the tokenizers library

    return GgufSource(path)


class _FolderSource:
    template_fix = "Replace it."

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config = config = Settings.read(folder / "tokenizer_config.json", optional=True)
        special = Settings.read(folder / "special_tokens_map.json", optional=True)
        self.names = named_tokens(special, config)
        self.tokenizer = open_tokenizer(folder, config)
        self.adds_bos = config.flag("add_bos_token")

    def templates(self) -> Mapping[str, str]:
        family = Settings.read(self._folder / "config.json", optional=True).values.get("model_type")
        return read_templates(self._folder, self._config, TEMPLATES.get(str(family)))

    def end_tokens(self) -> frozenset[int]:
        """Checkpoints disagree with themselves, so every file's ids count."""
        configs = read_config(self._folder), self.generation_config()
        listed = (token for config in configs for token in config.items("eos_token_id"))
        return frozenset(token for token in listed if type(token) is int)

    def generation_config(self) -> Settings:
        return Settings.read(self._folder / "generation_config.json", optional=True)
