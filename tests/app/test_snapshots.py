"""The text of the main screens."""

import pytest

from localmla.chat.updates import Reasoning
from localmla.engine.options import Options
from localmla.store.catalogue import catalogue
from localmla.tui.backends import local
from tests.app.window import LARGE, SMALL, restore_first_history, window
from tests.support.app_backend import Scripted

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("size", [SMALL, LARGE], ids=str)]

REPLY = """## Sorting

1. Pick a *key*, as [the guide](https://example.org) says:
   ```python
   sorted(people, key=age)
   ```

| Way | Copies |
|---|--:|
| `sorted` | yes |

> It is stable."""


async def test_a_chat_and_what_opens_over_it(size):
    restore_first_history()
    async with window(Scripted([Reasoning("Hm."), REPLY]), size) as w:
        await w.press("ctrl+o")
        await w.matches("chats")
        await w.press("escape")
        await w.say("How do I sort?")
        await w.matches("chat")
        await w.press("f2", "ctrl+t")
        await w.matches("knobs")
        await w.press("f2", "ctrl+t", "f3")
        await w.matches("figures")
        await w.press("f1")
        await w.matches("help")


async def test_the_first_run(size, monkeypatch):
    first = dict(list(catalogue().items())[:7])  # so that it may grow
    monkeypatch.setattr(local, "catalogue", lambda: first)
    backend = local.LocalBackend(Options(vram="16GiB", ram="8GiB"))
    async with window(backend, size, waits=False) as w:
        await w.matches("first-run")
