"""`launch`, `ps` and `stop`, with a real server. A script stands in for each agent."""

import json
import socket
import sys
import time
import tomllib

import pytest

from localmla.cli.client import Client
from localmla.cli.launch.shared_server import using_port
from tests.support.cli import localmla_here
from tests.support.fake_server import Server

AGENT = f"""#!{sys.executable} -IS
import json, os, sys
if sys.argv[1:] == ["--help"]:
    sys.exit(print("--no-daemon"))
with open(os.environ["RECORD"], "w") as file:
    json.dump([sys.argv[1:], dict(os.environ)], file)
sys.exit(7)
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Gives the arguments and the variables that the agent has got."""
    (programs := tmp_path / "bin").mkdir()
    for name in "codex", "claude", "opencode":
        (programs / name).write_text(AGENT)
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.setenv("RECORD", str(tmp_path / "record"))

    def launch(*arguments):
        done = localmla_here("launch", *arguments)
        assert done.status == 7, done.err
        return json.loads((tmp_path / "record").read_text())

    return launch


@pytest.fixture(autouse=True)
def client(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        client = Client("127.0.0.1", probe.getsockname()[1], "sesame")
    monkeypatch.setenv("LOCALMLA_PORT", str(client.port))
    monkeypatch.setenv("LOCALMLA_API_KEY", client.key)
    return client


def test_one_server_serves_every_agent_and_ends_with_the_last(
    launch, client, tiny_original, tmp_path, monkeypatch
):
    (user := tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(user))
    monkeypatch.setenv("no_proxy", "example.test")
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", '{"theme": "mine"}')
    assert localmla_here("ps", "--json").json() == {"url": None, "models": []}
    with using_port(client.port):  # as another `launch` would
        flags = "--context", 512, "--threads", 1, "--device", "cpu"
        arguments, variables = launch("Codex", tiny_original, *flags, "--", "exec", "--help")
        assert arguments[-3:] == ["--no-daemon", "exec", "--help"]
        config = tomllib.loads("\n".join(arguments[1:-3:2]))
        provider = config["model_providers"][config["model_provider"]]
        assert (config["model"], config["model_context_window"]) == ("tiny", 512)
        assert provider["base_url"] == f"{client.url}/v1" and "sesame" not in str(arguments)
        assert variables[provider["env_key"]] == "sesame"
        assert variables["NO_PROXY"] == "example.test,127.0.0.1"

        arguments, variables = launch("opencode", "--", "run")
        config = json.loads(variables["OPENCODE_CONFIG_CONTENT"])
        assert (arguments, config["theme"], config["model"]) == (["run"], "mine", "localmla/tiny")
        assert config["provider"]["localmla"]["models"]["tiny"]["limit"]["context"] == 512

        arguments, variables = launch("claude", "tiny")
        wanted = {"ANTHROPIC_BASE_URL": client.url, "ANTHROPIC_DEFAULT_HAIKU_MODEL": "tiny"}
        wanted |= {"ANTHROPIC_MODEL": "tiny", "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "512"}
        assert wanted.items() <= json.loads(arguments[1])["env"].items() <= variables.items()
        assert variables["ANTHROPIC_AUTH_TOKEN"] == "sesame" and "sesame" not in str(arguments)

        assert "--port 0" in localmla_here("launch", "codex", "--context", 99).refusal()
        assert "wants its key" in localmla_here("ps", "--api-key", "wrong").refusal()
        [model] = localmla_here("ps", "--json").json()["models"]
        assert (model["name"], model["context"], model["unloads_in_s"]) == ("tiny", 512, None)
        assert model["ram_bytes"] > 0 == model["vram_bytes"] and "512" in localmla_here("ps").out
        assert "is not installed" in localmla_here("stop", "other").refusal()
        assert localmla_here("stop", "tiny").out == "Unloaded tiny.\n"
        assert "has no model loaded" in localmla_here("stop").err
    deadline_s = time.monotonic() + 60
    while "No server" not in localmla_here("ps").err:
        assert time.monotonic() < deadline_s
        time.sleep(0.1)
    assert not list(user.iterdir())


def test_what_cannot_work_is_refused_before_an_agent_starts(launch, tiny_chat, monkeypatch):
    assert "Did you mean codex" in localmla_here("launch", "codx").refusal()
    assert "Name a model" in localmla_here("launch", "codex").refusal()
    with Server() as other:
        for command in ["launch", "codex", tiny_chat], ["ps"], ["stop"]:
            refusal = localmla_here(*command, "--port", other.server_port).refusal()
            assert "does not answer as localmla" in refusal
    flags = "--context", 10**9, "--port", 0
    assert "more than this model's" in localmla_here("launch", "codex", tiny_chat, *flags).refusal()
    monkeypatch.setenv("PATH", str(tiny_chat))
    assert "npm install --global opencode-ai" in localmla_here("launch", "opencode").refusal()


def test_list_judges_for_memory_that_is_not_here():
    def runs(*flags):
        offers = localmla_here("list", *flags, "--json").json()["available"]
        return next(each["runs"] for each in offers if each["name"] == "deepseek-v2-lite")

    assert runs("--vram", "24GiB", "--ram", "4g") == "in VRAM"
    assert runs("--vram", "8GiB", "--ram", "32GB") == "in VRAM and RAM"
    assert runs("--vram", "4GiB", "--ram", "4GiB") == "from disk, slowly"
    assert "not a size" in localmla_here("list", "--vram", "8").refusal()
