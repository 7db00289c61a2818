"""Codex and opencode, set up to talk to one loopback port and to nothing else."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

_CODEX_SETTINGS = """
model = "tiny"
model_provider = "localmla"
model_instructions_file = "{instructions}"
check_for_update_on_startup = false
web_search = "disabled"

[model_providers.localmla]
name = "localmla"
base_url = "{url}/v1"
wire_api = "responses"

[analytics]
enabled = false

[feedback]
enabled = false

[otel]
exporter = "none"
metrics_exporter = "none"
trace_exporter = "none"

[features]
"""
# They would fetch a catalogue, start a daemon, or retry for ever.
_CODEX_FEATURES_OFF = (
    "api_key_model_discovery",
    "apps",
    "daemon_auto_start",
    "daemon_updates",
    "in_app_updates",
    "model_catalog_lookup",
    "plugins",
    "remote_plugin",
    "tool_suggest",
    "unbounded_connection_retries",
)
_OPENCODE_OFF = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "CLAUDE_CODE")


@dataclass
class Agent:
    """Each `say` runs the program afresh, on the conversation that it has stored."""

    program: ClassVar[str]
    image_tool: ClassVar[tuple[str, str]]  # the tool that opens an image, and its parameter
    url: str
    folder: Path  # its HOME, and where it works
    has_begun: bool = False

    def _run(self, arguments, **variables):
        self.has_begun = True
        done = subprocess.run(
            [self.program, *map(str, arguments)],
            cwd=self.folder,
            env={"PATH": os.environ["PATH"], "HOME": str(self.folder), **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.stdout, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]


class Codex(Agent):
    program, image_tool = "codex", ("view_image", "path")

    def say(self, text, image=None):
        """Returns the answer, or the error that has ended the turn."""
        (own := self.folder / ".codex").mkdir(exist_ok=True)
        (instructions := own / "instructions.md").write_text("You are a coding agent.")
        settings = _CODEX_SETTINGS.format(url=self.url, instructions=instructions)
        settings += "".join(f"{feature} = false\n" for feature in _CODEX_FEATURES_OFF)
        (own / "config.toml").write_text(settings)
        arguments = ["exec", *(["resume", "--last"] if self.has_begun else []), text]
        arguments += ["--json", "--skip-git-repo-check", *(["--image", image] if image else [])]
        *events, last = self._run(arguments)
        if last["type"] == "turn.failed":
            return last["error"]["message"]
        items = [event["item"] for event in events if event["type"] == "item.completed"]
        return [item["text"] for item in items if item["type"] == "agent_message"][-1]


@dataclass
class Opencode(Agent):
    program, image_tool = "opencode", ("read", "filePath")
    package: str = "@ai-sdk/openai-compatible"  # decides the API; the program has it built in

    def say(self, text, image=None):
        """Returns the answer, or the error that has ended the turn."""
        model = {"modalities": {"input": ["text", "image"], "output": ["text"]}}
        provider = {
            "npm": self.package,
            "options": {"baseURL": f"{self.url}/v1", "apiKey": "any"},
            "models": {"tiny": model},
        }
        settings = {
            "provider": {"localmla": provider},
            "enabled_providers": ["localmla"],
            "model": "localmla/tiny",
            "autoupdate": False,
            "share": "disabled",
            "snapshot": False,
            "agent": {"build": {"prompt": "You are a coding agent."}, "title": {"disable": True}},
        }
        arguments = ["run", text, "--pure", "--format", "json"]
        arguments += ["--continue"] if self.has_begun else []
        events = self._run(
            [*arguments, *(["--file", image] if image else [])],
            OPENCODE_CONFIG_CONTENT=json.dumps(settings),
            npm_config_offline="true",  # it would install its package for plugins
            **{f"OPENCODE_DISABLE_{name}": "1" for name in _OPENCODE_OFF},
        )
        if events[-1]["type"] == "error":
            return events[-1]["error"]["data"]["message"]
        return [event["part"]["text"] for event in events if event["type"] == "text"][-1]
