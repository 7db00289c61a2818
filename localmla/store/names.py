"""What a MODEL argument means."""

import difflib
import os
import re
from pathlib import Path

from localmla.errors import InputError, ModelError
from localmla.store.catalogue import catalogue

LOCAL = "local/"  # leads the name of a model that was installed from a folder
_REPOSITORY = re.compile(r"(?!.*(--|\.\.))\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)


def resolve(model: str | os.PathLike[str]) -> Path | str:
    """A folder, or a repository's `org/name`. A catalogue name wins, unless `./` leads it."""
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"{model!r} is no model. Give a name, an org/name or a folder.")
    text = os.fspath(model).strip()
    if isinstance(model, str) and (listing := catalogue().get(text.lower())):
        return listing.repository
    folder = Path(os.path.expanduser(model))  # noqa: PTH111  pathlib's raises on an unknown user
    if text and os.path.isdir(folder):  # noqa: PTH112  pathlib's raises on a name that is too long
        return folder
    if os.path.isfile(folder):  # noqa: PTH113
        raise ModelError(f"{folder} is a file. Name the model's folder, which holds config.json.")
    if isinstance(model, str) and _REPOSITORY.fullmatch(text):
        return text
    near = difflib.get_close_matches(text.lower(), catalogue(), 1)
    hint = f"Did you mean {near[0]}?" if near else "See `localmla list`."
    raise ModelError(f"{text[:200]!r} is no catalogue name, hub org/name or folder. {hint}")


def short_name(repository: str) -> str:
    names = {listing.repository.lower(): name for name, listing in catalogue().items()}
    return names.get(repository.lower(), repository)


def local_name(folder: Path) -> str:
    return LOCAL + (
        "-".join(re.findall(r"\w+(?:\.\w+)*", folder.resolve().name, re.ASCII)) or "model"
    )
