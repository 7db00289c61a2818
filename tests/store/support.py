from pathlib import Path

from tests.support.cli import localmla_here
from tests.support.hub import REPOSITORY

UNFINISHED = Path(__file__).parents[1] / "fixtures/unfinished"
SOURCE = UNFINISHED / "repository"
NAME = REPOSITORY.lower()
ROOT = "models/makers--tiny-chat"  # in the home


def pull(*arguments):
    return localmla_here("pull", *arguments, "--json")


def rm(name):
    return localmla_here("rm", name, "--json")


def listed(state):
    return [model["name"] for model in localmla_here("list", "--json").json()[state]]


def tree(folder):
    """Each file's bytes, and None for each folder."""
    paths = folder.rglob("*")
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in paths}


def weights(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.safetensors")}


def plant(*paths):
    """Files of the user's own."""
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("precious")
    return paths


def survive(paths):
    return all(path.is_file() and path.read_text() == "precious" for path in paths)


def answer(model, *arguments):
    small = ("--max-tokens", 4, "--context", 256, "--threads", 1, "--device", "cpu")
    return localmla_here("run", model, "Hi", *small, *arguments, "--json")


def prompt_tokens(model, *arguments):
    """Which model answers, of those that `apps.model` has told apart by their templates."""
    return answer(model, *arguments).json()["prompt_tokens"]
