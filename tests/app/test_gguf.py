import pytest

from localmla.cli import chat
from localmla.cli.settings import Settings
from localmla.engine.options import Options
from localmla.reporting import Reporter
from localmla.tui.backends.local import LocalBackend
from tests.app.window import window
from tests.support.apps import model, write
from tests.support.cli import localmla_here


@pytest.mark.anyio
async def test_the_picker_offers_other_apps_models_and_runs_one_in_place(apps):
    apps.ollama("gemma/latest", model(general__architecture="gemma9"))
    apps.ollama("qwen3/30b", model(7), params={"temperature": 0.25, "num_predict": 2})
    long_name = "unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF"
    apps.hub(long_name, "Qwen3-UD-Q4_K_XL.gguf", model(element="bfloat16"))
    before, backend = apps.state(), LocalBackend(Options("cpu", 1, context=256))
    async with window(backend, waits=False, notifications=True) as w:
        await w.sees("Runs in place, from Ollama")
        [row] = [line for line in w.lines if "qwen3:30b" in line]
        assert "★" in row and "Ollama" in row and "granite-moe-1b" in w.text
        [row] = [line for line in w.lines if ":UD-Q4_K_XL" in line]
        assert "Qwen3-Coder-30B" in row and "hub cache  in " in row
        await w.press("up", "enter")
        await w.sees("gemma:latest cannot run")
        await w.press("down", "enter")
        await w.until(lambda: w.session.profile)
        await w.say("Hi")
        assert w.session.meter.prompt_tokens == 7 and w.session.model == "qwen3:30b"
        assert w.session.profile.defaults["temperature"] == 0.25
    assert apps.state() == before


@pytest.mark.anyio
async def test_a_file_keeps_its_base_under_the_name_that_the_chat_records(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    localmla_here("quantize", write(model(9), tmp_path / "a"), "--out", "base", "--json").json()
    file = write(model(3), tmp_path / "files/tiny.gguf")
    flags = {"device": "cpu", "threads": 1, "context": 256}
    backend = chat._local_backend("files", Settings.read(Reporter()), flags, "base")
    async with window(backend, model="files") as w:
        w.session.choose({"max_tokens": 1})
        file.touch()  # so it is loaded again, by that name
        await w.say("Hi")
        assert (w.session.model, w.session.meter.prompt_tokens) == (str(file), 9)
