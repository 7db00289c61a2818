"""The user's choices. They lie outside `cache/`, so that deleting it switches nothing on."""

import json
from pathlib import Path
from typing import NamedTuple

from localmla.errors import InputError
from localmla.files import home, replace_file

_VERSION = 1


def settings_file() -> Path:
    return home() / "prefix-cache.json"


class CacheSettings(NamedTuple):
    enabled: bool = True
    limit_bytes: int = 10 * 10**9

    @classmethod
    def read(cls, path: Path) -> "CacheSettings":
        try:
            document = json.loads(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except (ValueError, RecursionError):
            document = None
        match document:
            case {"version": version, "enabled": bool(enabled), "limit_bytes": int(limit)}:
                if version == _VERSION and limit > 0:
                    return cls(enabled, limit)
        raise InputError(
            f"{path} is damaged, or from a later localmla, so the prefix cache is off. Run "
            "`localmla cache on` or `localmla cache off`."
        )

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        document = {"version": _VERSION, **self._asdict()}
        replace_file(path, (json.dumps(document, indent=2) + "\n").encode())
