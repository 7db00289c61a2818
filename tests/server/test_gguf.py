"""GGUF files on the port: served by path, installed, or held by another app."""

import pytest

from localmla.engine.options import Options
from localmla.reporting import Reporter
from localmla.server.names import Names
from localmla.worker import Worker
from tests.server.support import CHAT, COMPLETIONS, body_for, running, who
from tests.support.apps import model, write
from tests.support.cli import localmla_here
from tests.support.hub import Files, Hub

pytestmark = pytest.mark.xdist_group("port")


def cards(port):
    return [card["id"] for card in port.json("/v1/models")["data"]]


def test_a_file_and_ollamas_model_answer_each_with_its_own_template(apps):
    first = apps.hub("a/b", "Tiny-Q8_0.gguf", model(3), parts=2)
    apps.ollama("qwen3/30b", model(), system="Be brief.", params={"num_predict": 2})
    options, before = Options("cpu", 1, context=256), apps.state()
    names = Names(str(first.with_name("Tiny-Q8_0-00002-of-00002.gguf")), [])
    with running(names, lambda source: Worker.start(source, options, Reporter())) as port:
        assert cards(port) == ["Tiny-Q8_0", "a/b:Q8_0", "qwen3:30b"]
        reply = port.json(CHAT, {**body_for(CHAT), "model": ""})
        assert (reply["model"], reply["usage"]["prompt_tokens"]) == ("Tiny-Q8_0", 3)
        messages = [{"role": "user", "content": "Hi"}]
        usage = port.openai.chat.completions.create(model="Qwen3:30B", messages=messages).usage
        # A token for each byte, and five controls.
        text = "system\nBe brief.\nuser\nHi\nassistant\n"
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(text) + 6, 2)
    assert apps.state() == before


def test_installed_types_are_listed_and_other_apps_come_after_aliases(serve, apps, tmp_path):
    for tag in ("Q4_0", "Q8_0"):
        file = write(model(), tmp_path / f"a-{tag}.gguf")
        localmla_here("pull", file, "--name", "a/b", "--json").json()
    for name in ("gpt-oss/20b", "one/latest"):
        apps.ollama(name, model())
    apps.ollama("gemma/latest", model(general__architecture="gemma9"))
    port = serve("one", [("gpt-*", None)])
    assert cards(port) == ["one", "a/b:q4_0", "a/b:q8_0", "broken", "two", "one:latest"]
    assert port.json("/v1/models/hf.co/A/B:Q8_0") and who(port, "a/b:Q8_0") == "q8_0"
    assert [who(port, name) for name in ("gpt-oss:20b", "one", "one:latest")] == [
        "one",
        "one",
        "blobs",
    ]
    assert "gemma9" in port.call(COMPLETIONS, {"model": "gemma", "prompt": "a"}).refusal(400)


def test_a_request_opens_no_path_and_starts_no_download(serve, apps, tmp_path, monkeypatch):
    file = write(model(), tmp_path / "files/loose-Q8_0.gguf")
    blob = apps.ollama("qwen3/30b", model())
    monkeypatch.chdir(file.parent)
    with Hub(file.parent, tmp_path / "hf") as hub:
        hub.serve_this_process(monkeypatch)
        hub.repositories["a/b-gguf"] = Files(file.parent)
        port = serve()
        paths = [
            str(file),
            file.name,
            ".",
            str(blob),
            f"ollama://{blob}",
            f"llama.cpp://{file.name}",
        ]
        for name in (*paths, "a/b-GGUF:Q8_0", f"hf.co/a/b-GGUF/{file.name}", "qwen3:../30b"):
            assert port.call(COMPLETIONS, {"model": name, "prompt": "a"}).refusal(404)
        assert who(port, "") == "one" and len(port.workers) == 1 and not hub.requests


def test_a_served_name_follows_its_app_and_nothing_else(serve, apps, home):
    apps.ollama("three/latest", model(1))
    port = serve("three")
    assert who(port, "") == "blobs"
    (home / "models/two").rename(home / "models/three")
    apps.ollama("three/latest", model(2))  # pulled again
    assert who(port, "three") == "blobs" and len(port.workers) == 2
    next(apps.ollama_folder.rglob("latest")).unlink()
    assert "not installed" in port.call(COMPLETIONS, {"model": "", "prompt": "a"}).refusal(404)


def test_a_base_goes_with_the_served_file_alone(apps, tmp_path):
    apps.ollama("qwen3/30b", model())
    names = Names(str(write(model(), tmp_path / "tiny.gguf")), [("fast", None)], tmp_path)
    bases = [names.find(name).source.base for name in ("", "tiny", "fast", "qwen3:30b")]
    assert bases == [tmp_path, tmp_path, tmp_path, None]
