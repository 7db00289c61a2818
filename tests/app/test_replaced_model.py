"""Another terminal removes the model that a window has loaded, and pulls another in its name."""

import pytest

from localmla.engine.options import Options
from localmla.tui.backends.local import LocalBackend
from tests.app.window import window
from tests.support.cli import localmla_here
from tests.support.tiny import change_json


@pytest.mark.anyio
async def test_the_new_model_answers_and_a_removed_one_is_not_fetched_again(tiny_chat):
    def install(greeting):
        """The template tells the two models apart: the second makes a longer prompt."""
        template = f"{greeting}{{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}"
        change_json(tiny_chat / "tokenizer_config.json", chat_template=template)
        localmla_here("pull", tiny_chat, "--name", "mine", "--json").json()

    install("")
    backend = LocalBackend(Options("cpu", 1, context=512))
    async with window(backend, model="mine") as w:
        w.session.choose({"max_tokens": 2})
        await w.say("Hi")
        before = w.session.meter.prompt_tokens
        localmla_here("rm", "mine", "--json").json()
        await w.press("ctrl+n")
        await w.say("Hi")
        assert "mine has been removed" in w.text and w.draft == "Hi"
        install("Good morning to you. ")
        await w.press("enter")
        await w.rests()
        assert w.session.meter.prompt_tokens > before
