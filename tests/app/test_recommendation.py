"""What the first screen recommends, on several computers."""

import pytest

from localmla.engine.options import Options
from localmla.tui.backends.local import LocalBackend
from tests.support.apps import model


async def recommended(vram, ram):
    offers = await LocalBackend(Options(vram=vram, ram=ram)).offers()
    return [offer.name for offer in offers if offer.recommended]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("vram", "ram", "best"),
    [
        ("24GiB", "64GiB", "qwen3.6-35b-a3b"),
        ("8GiB", "24GiB", "qwen3.6-35b-a3b"),
        ("8GiB", "12GiB", "gemma-4-26b-a4b"),
        ("8GiB", "8GiB", "gpt-oss-20b"),
        ("6GiB", "4GiB", "minicpm3-4b"),
    ],
)
async def test_the_best_that_fits(vram, ram, best):
    assert await recommended(vram, ram) == [best]


@pytest.mark.anyio
async def test_a_model_that_is_here_already_comes_first(apps):
    apps.ollama("tiny/1m", model())
    assert await recommended("24GiB", "64GiB") == ["tiny:1m"]
