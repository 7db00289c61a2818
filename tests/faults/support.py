"""Seeds, damage, and what counts as a good ending."""

import os
import shutil
from random import Random

import pytest

from tests.support.cli import localmla_here
from tests.support.hub import REPOSITORY
from tests.support.sources import FIXTURES

ROUNDS = int(os.environ.get("LOCALMLA_TEST_ROUNDS", "1"))
EVERY_FORMAT = FIXTURES.parent / "format-2"
NAME = REPOSITORY.lower()
ON_THE_CPU = "--device", "cpu", "--threads", 1, "--context", 512
QUESTION = "Long enough for its pages to be kept on disk. " * 6
RUN = "run", NAME, QUESTION, "--max-tokens", 4, *ON_THE_CPU, "--json"
_ODD_VALUES = (
    *(None, True, False, "", "x", "..", "\0", "\ud800", [], [[]], {}, {"": None}),
    *(-1, 0, 1, 2, 3, 31, 33, 1024, 2**24, 2**31, 2**63, 10**400),
    *(0.5, -0.5, 1e-320, 1e-40, 9e29, 1e308, float("nan"), float("inf")),
)


def seeded(count):
    """Runs a test so many times in each round, with a `random` of its own."""
    return pytest.mark.parametrize("random", range(count * ROUNDS), indirect=True)


def cut(data, random: Random):
    return data[: random.randrange(len(data))]


def flip(data, random: Random):
    place = random.randrange(len(data))
    return data[:place] + bytes([data[place] ^ 1 << random.randrange(8)]) + data[place + 1 :]


def mutated(document, random: Random):
    """A copy of some JSON, in which one value at any depth is odd, a little off, or gone."""
    if not (isinstance(document, dict | list) and document and random.random() < 0.9):
        if type(document) is int and random.random() < 0.5:
            return random.choice([document - 1, document + 1, document // 2, document * 2])
        return random.choice(_ODD_VALUES)
    copy = document.copy()
    key = random.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if random.random() < 0.1:
        del copy[key]
    else:
        copy[key] = mutated(copy[key], random)
    return copy


def add_tokenizer(folder):
    for path in EVERY_FORMAT.glob("tokenizer*"):
        shutil.copyfile(path, folder / path.name)
    return folder


def content(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def listed(state):
    return [model["name"] for model in localmla_here("list", "--json").json()[state]]


def worked(result):
    """Or else it has failed cleanly, and said why."""
    assert "Traceback" not in result.err, result.err
    assert result.status == 0 or (result.status == 1 and "Error: " in result.err), result
    return result.status == 0
