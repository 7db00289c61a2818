import pytest

from localmla.engine.options import Options
from localmla.tui.backends.local import LocalBackend
from tests.app.window import LARGE, window
from tests.support.apps import model


@pytest.mark.anyio
async def test_the_picker_offers_other_apps_models_and_runs_one_in_place(apps):
    apps.ollama("gemma/latest", model(general__architecture="gemma9"))
    apps.ollama("qwen3/30b", model(7), params={"temperature": 0.25, "num_predict": 2})
    before, backend = apps.state(), LocalBackend(Options("cpu", 1, context=256))
    async with window(backend, LARGE, waits=False, notifications=True) as w:
        await w.sees("Runs in place, from Ollama")
        [row] = [line for line in w.lines if "qwen3:30b" in line]
        assert "★" in row and "Ollama" in row and "granite-moe-1b" in w.text
        await w.press("up", "enter")
        await w.sees("gemma:latest cannot run")
        await w.press("down", "enter")
        await w.until(lambda: w.session.profile)
        await w.say("Hi")
        assert w.session.meter.prompt_tokens == 7 and w.session.model == "qwen3:30b"
        assert w.session.profile.defaults["temperature"] == 0.25
    assert apps.state() == before
