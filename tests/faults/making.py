"""The ways in which a model is made, and what each gives when nothing goes wrong."""

from typing import NamedTuple

import pytest

from localmla.store.home import Slot
from tests.faults.forked import forked
from tests.faults.support import EVERY_FORMAT, NAME, content

WAYS = ("pull", "pull and keep", "copy", "quantize", "quantize into a folder")


class Calm(NamedTuple):
    files: dict[str, bytes]
    steps: list[str]


def prepare(way, source, home):
    """The command, and the folder of its result."""
    if way == "copy":
        return ("pull", EVERY_FORMAT, "--name", "copy:all", "--json"), Slot("copy", "all").folder
    if way.startswith("pull"):
        keep = ["--keep-source"] * (way == "pull and keep")
        return ("pull", NAME, *keep, "--json"), Slot(NAME).folder
    out = home / "made/out"
    (out if way == "quantize into a folder" else out.parent).mkdir(parents=True, exist_ok=True)
    return ("quantize", source, "--out", out, "--json"), out


def undisturbed(way, source, home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCALMLA_HOME", str(home))
        arguments, out = prepare(way, source, home)
        result, steps = forked(*arguments)
    result.json()
    return Calm(content(out), steps)


def model_files(out):
    """Without the hidden ones, which tell of work under way."""
    return {name: data for name, data in content(out).items() if not name.startswith(".")}
