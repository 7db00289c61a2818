"""How each agent is pointed at the port: by flags and variables, and never by a file."""

import json
import os
import subprocess
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from localmla.errors import InputError

KEY_VARIABLE = "LOCALMLA_LAUNCH_KEY"  # other users of the machine can read a command line
_PROVIDER = "localmla"
_LONGEST_REPLY = 32_000  # tokens, which opencode and Claude Code ask for unless they are told
_CLAUDE_MODELS = (
    "ANTHROPIC_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
    *(f"ANTHROPIC_DEFAULT_{alias}_MODEL" for alias in ("FABLE", "OPUS", "SONNET", "HAIKU")),
)
_CLAUDE_CLOUDS = ("ANTHROPIC_AWS", "BEDROCK", "FOUNDRY", "MANTLE", "VERTEX")


class Served(NamedTuple):
    url: str  # without /v1
    key: str  # any text, if the server has none
    model: str
    context: int

    @property
    def longest_reply(self) -> int:
        """Agents keep this much of the context free, and compact the rest."""
        return min(self.context // 4, _LONGEST_REPLY)


class Start(NamedTuple):
    arguments: list[str]
    variables: dict[str, str]


class Agent(NamedTuple):
    package: str  # at npm
    start: Callable[[str, Served, Sequence[str]], Start]  # of its program and the user's arguments


def _codex(program: str, served: Served, own: Sequence[str]) -> Start:
    provider = {
        "name": _PROVIDER,
        "base_url": f"{served.url}/v1",
        "wire_api": "responses",
        "env_key": KEY_VARIABLE,
    }
    settings = {
        "model": served.model,
        "model_provider": _PROVIDER,
        "model_context_window": served.context,
        **{f"model_providers.{_PROVIDER}.{key}": value for key, value in provider.items()},
    }
    # JSON's strings and numbers are TOML's too.
    pairs = [("-c", f"{k}={json.dumps(v, ensure_ascii=False)}") for k, v in settings.items()]
    arguments = [word for pair in pairs for word in pair]
    # Its shared background server would have neither these settings nor the key.
    usage = subprocess.run([program, "--help"], capture_output=True, stdin=subprocess.DEVNULL)
    arguments += ["--no-daemon"] * (b"--no-daemon" in usage.stdout and "--no-daemon" not in own)
    return Start([*arguments, *own], {KEY_VARIABLE: served.key})


def _opencode(program: str, served: Served, own: Sequence[str]) -> Start:
    """It lays `OPENCODE_CONFIG_CONTENT` over all of the user's files."""
    limit = {"context": served.context, "output": served.longest_reply}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{served.url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}"},
        "models": {served.model: {"limit": limit}},
    }
    try:
        config: dict[str, Any] = json.loads(os.environ.get("OPENCODE_CONFIG_CONTENT") or "{}")
        config["provider"] = {**config.get("provider", {}), _PROVIDER: provider}
    except (ValueError, TypeError, AttributeError):
        raise InputError("OPENCODE_CONFIG_CONTENT is no object in plain JSON. Unset it.") from None
    config |= dict.fromkeys(("model", "small_model"), f"{_PROVIDER}/{served.model}")
    config["enabled_providers"] = [_PROVIDER]  # or one of its agents could still use a cloud
    variables = {"OPENCODE_CONFIG_CONTENT": json.dumps(config), KEY_VARIABLE: served.key}
    return Start(list(own), variables)


def _claude(program: str, served: Served, own: Sequence[str]) -> Start:
    variables = {
        "ANTHROPIC_BASE_URL": served.url,
        "ANTHROPIC_API_KEY": "",
        **dict.fromkeys(_CLAUDE_MODELS, served.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(served.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(served.longest_reply),
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in _CLAUDE_CLOUDS},
    }
    # The `env` of the user's settings.json wins over variables, and `--settings` over that.
    arguments = ["--settings", json.dumps({"env": variables}), *own]
    return Start(arguments, {**variables, "ANTHROPIC_AUTH_TOKEN": served.key})


AGENTS = {
    "codex": Agent("@openai/codex", _codex),
    "claude": Agent("@anthropic-ai/claude-code", _claude),
    "opencode": Agent("opencode-ai", _opencode),
}
