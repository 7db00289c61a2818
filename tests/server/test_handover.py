"""`serve --engine`, with a stand-in that reports how it was started."""

import json
import os
import socket
import sys

import pytest

from localmla.checkpoint.reader import Checkpoint
from localmla.reporting import Reporter
from localmla.store.exports import kept_export
from localmla.store.install import installed_folder
from localmla.store.runnable import Runnable
from tests.support.cli import localmla, localmla_here
from tests.support.tiny import change_json

KEY = 'se"cr#et:1'
STAND_IN = f"""#!{sys.executable}
import json, os, socket, sys
flags = dict(zip(sys.argv, sys.argv[1:]))
socket.create_server((flags["--host"], int(flags["--port"])))
key = os.environ.get("VLLM_API_KEY")
if flags.get("--config", "").endswith(".yaml"):
    key = json.load(open(flags["--config"]))["api-key"]
print(json.dumps({{"key": key, "listed": open("/proc/self/cmdline").read().split("\\0")[2:-1]}}))
sys.exit(7)
"""


@pytest.fixture
def engines(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    for name in ("vllm", "sglang"):
        (folder / name).write_text(STAND_IN)
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def installed(tiny_chat):
    localmla_here("pull", tiny_chat, "--name", "mine", "--json").json()
    return installed_folder("mine")


@pytest.mark.parametrize(
    ("engine", "dashes", "own"),
    [
        ("vllm", [], {"--tensor-parallel-size": "2", "--max-model-len": "512"}),
        ("sglang", ["--"], {"--tp-size": "2", "--context-length": "512"}),
    ],
)
def test_the_engine_gets_name_port_key_and_context(engine, dashes, own, engines, installed, home):
    export = kept_export(Runnable(installed), Reporter())
    further = ["--enable-expert-parallel", "--nnodes", "2", "--x={'a b'}"]
    ours = ["--engine", engine, "--tensor-parallel", 2, "--context", 512, "--port", 0]
    result = localmla("serve", "mine", *ours, "--api-key", KEY, *dashes, *further)
    assert result.status == 7, result.err
    seen = json.loads(result.out)
    words = seen["listed"]
    assert words[:2] == ["serve", str(export)] and words[-4:] == further
    flags = dict(zip(words[2:-4:2], words[3:-4:2], strict=True))
    assert flags.items() >= {**own, "--served-model-name": "mine", "--host": "127.0.0.1"}.items()
    assert f"http://127.0.0.1:{flags['--port']}/v1" in result.err and "Exporting" not in result.err
    assert seen["key"] == KEY and "cr#et" not in " ".join(words) + result.err
    stored = (path for path in home.rglob("*") if not path.is_symlink() and path.is_file())
    assert not any(b"cr#et" in path.read_bytes() for path in stored)


def test_an_export_is_kept_until_its_model_changes_or_goes(installed, home):
    first = kept_export(Runnable(installed), Reporter())
    assert Checkpoint(first) and kept_export(Runnable(first), Reporter()) == first
    written = (first / "config.json").stat().st_mtime_ns
    assert (
        kept_export(Runnable(installed), Reporter()) / "config.json"
    ).stat().st_mtime_ns == written
    change_json(installed / "config.json", max_position_embeddings=999_999)
    second = kept_export(Runnable(installed), Reporter())
    assert Checkpoint(second).architecture.max_context == 999_999 and not first.exists()
    localmla_here("rm", "mine", "--json").json()
    assert not list(home.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("MODEL --engine tgi", "Choose vllm or sglang"),
        ("--engine vllm", "needs a model"),
        ("--engine vllm --enforce-eager", "needs a model"),
        ("MODEL --tensor-parallel 2", "add --engine"),
        ("MODEL --enforce-eager", "No such option"),
        ("MODEL --engine vllm --tensor-parallel 0", "--tensor-parallel"),
        ("MODEL --engine vllm --vram 8g", "--vram is for localmla's own"),
        ("MODEL --engine vllm -- --api-key=k", "Give --api-key to localmla"),
        ("MODEL --engine vllm --api_key k", "Give --api-key to localmla"),
        ("MODEL --engine vllm --host 0.0.0.0", "needs a key"),
        ("MODEL --engine sglang --api-key k --config mine.yaml", "one --config"),
        ("MODEL --engine vllm --port TAKEN", "is in use"),
    ],
)
def test_a_mistake_costs_no_export(arguments, named, engines, tiny_original, home, monkeypatch):
    monkeypatch.delattr(os, "execve")  # it would replace pytest
    with socket.create_server(("127.0.0.1", 0)) as taken:
        stand_for = {"MODEL": tiny_original, "TAKEN": taken.getsockname()[1]}
        words = [stand_for.get(word, word) for word in arguments.split()]
        assert named in localmla_here("serve", *words).refusal()
    assert not home.exists()


def test_a_missing_engine_is_named(tiny_original, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    refusal = localmla_here("serve", tiny_original, "--engine", "sglang").refusal()
    assert "pip install sglang" in refusal
