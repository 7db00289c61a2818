"""Whether the optional packages are there."""

import importlib.util
import shlex
import sys

_REQUIREMENT = "sentence-transformers>=6.3"  # the extra `embeddings` of pyproject.toml


def missing_extra() -> str | None:
    """If sentence-transformers is not installed: a sentence with the command that installs it."""
    if importlib.util.find_spec("sentence_transformers"):
        return None
    command = shlex.join([sys.executable, "-m", "pip", "install", _REQUIREMENT])
    return f"Embedders and rerankers need sentence-transformers. Install it: {command}"
