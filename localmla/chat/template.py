"""A checkpoint's own chat template, rendered in a sandbox as transformers renders it."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError

from localmla.chat.messages import Message
from localmla.chat.sandbox import MAX_SOURCE_CHARACTERS, Sandbox, TemplateLimitError, limited
from localmla.checkpoint.settings import Settings
from localmla.errors import InputError, ModelError
from localmla.text import decode_text

DEFAULT, TOOL_USE = "default", "tool_use"  # the names of the templates that are used
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token")


class Verbatim(str):
    """JSON that a template may print or pass to `tojson`. It stays as the model wrote it."""


class ChatTemplate:
    def __init__(
        self,
        source: str,
        tokens: Mapping[str, str],
        fix: str = "Replace it.",
        needs_tools: bool = False,
    ) -> None:
        """One that `needs_tools` loops over them untested, so it gets an empty list for none."""
        self.source, self._needs_tools = source, needs_tools
        environment = Sandbox({"tojson": _to_json})
        environment.globals.update(tokens, raise_exception=_refuse, strftime_now=_now)
        # transformers' `generation` blocks only mark text for training.
        source = re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", source)
        try:
            self._template = environment.template_of(source)
        except (TemplateError, RecursionError, SyntaxError, ValueError, MemoryError) as error:
            raise ModelError(f"The chat template is not valid: {error}. {fix}") from None

    def render(self, messages: Sequence[Message], /, **variables: Any) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        if self._needs_tools and not variables.get("tools"):
            variables["tools"] = []
        try:
            with limited():
                return self._template.render({**defaults, **variables, "messages": messages})
        except (InputError, TemplateLimitError):
            raise
        except Exception as error:  # a template can fail as any Python expression can
            raise ModelError(
                f"The model's chat template failed on these messages: {error}. "
                "Check their roles and order."
            ) from None


def read_templates(folder: Path, config: Settings, usual: str | None = None) -> dict[str, str]:
    """By name. A file of its own wins over the templates in `tokenizer_config.json`."""
    if (path := folder / "chat_template.jinja").is_file():
        with path.open("rb") as file:
            data = file.read(8 * MAX_SOURCE_CHARACTERS)  # enough to be refused as too long
            return {DEFAULT: decode_text(data, path, ModelError, is_whole=not file.read(1))}
    for settings in (Settings.read(folder / "chat_template.json", optional=True), config):
        templates: dict[str, str] = {}
        for each in settings.items("chat_template"):
            is_named = isinstance(each, dict)
            name, source = (each.get("name"), each.get("template")) if is_named else (DEFAULT, each)
            if name in (DEFAULT, TOOL_USE) and isinstance(source, str):
                templates.setdefault(name, source)
        if templates:
            return templates
    if usual:
        return {DEFAULT: usual}
    raise ModelError(
        f"{folder} has no chat template. Use the model's chat or instruct version, or put a "
        "chat_template.jinja into the folder."
    )


def named_tokens(*configs: Settings) -> dict[str, str]:
    """Such as `bos_token`. Later configs win."""
    found = ((name, config.values.get(name)) for config in configs for name in _NAMED_TOKENS)
    texts = ((name, v.get("content") if isinstance(v, dict) else v) for name, v in found)
    return {name: text for name, text in texts if isinstance(text, str)}


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    if isinstance(value, Verbatim):
        return str(value)
    if isinstance(value, dict) and any(isinstance(each, Verbatim) for each in value.values()):
        pairs = (f"{_to_json(key)}: {_to_json(each)}" for key, each in value.items())
        return f"{{{', '.join(pairs)}}}"
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"The model's chat template refuses these messages: {reason}")
