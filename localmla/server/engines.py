"""Hands the port over to vLLM or SGLang, for what outgrows one GPU."""

import json
import os
import shlex
import shutil
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn

from localmla.errors import InputError, ResourceError
from localmla.files import home
from localmla.platform.private_files import file_in_memory
from localmla.reporting import Reporter
from localmla.server.listener import url_of


class _Flags(NamedTuple):
    tensor_parallel: str
    context: str


_ENGINES = {
    "vllm": _Flags("--tensor-parallel-size", "--max-model-len"),
    "sglang": _Flags("--tp-size", "--context-length"),
}
_GUARDED = ("--host", "--port", "--api-key")  # localmla checks these, and hides the last


@dataclass(frozen=True)
class Handover:
    """Making one refuses what it can, so that a mistake costs no export."""

    engine: str
    tensor_parallel: int | None
    context: int | None
    further: Sequence[str]
    key: str | None = field(repr=False)

    def __post_init__(self) -> None:
        if self.engine not in _ENGINES:
            raise InputError(f"--engine is {self.engine[:100]!r}. Choose vllm or sglang.")
        for flag in (word.partition("=")[0].replace("_", "-") for word in self.further):
            if flag in _GUARDED:
                raise InputError(f"Give {flag} to localmla: spelt so, and before any `--`.")
            if flag == "--config" and self.key and self.engine == "sglang":
                raise InputError(
                    "SGLang takes one --config, and gets the key through it. Pass the settings "
                    "of your file as arguments."
                )
        self._program()

    def _program(self) -> str:
        beside_localmla = str(Path(sys.executable).parent)
        if found := shutil.which(self.engine) or shutil.which(self.engine, path=beside_localmla):
            return found
        raise ResourceError(
            f"There is no `{self.engine}` on the PATH. Install it in an environment of its own "
            f"(pip install {self.engine}), and add that one's bin folder to the PATH."
        )

    def start(self, export: Path, name: str, listener: socket.socket, log: Reporter) -> NoReturn:
        """The engine takes this process's place, with its signals and its exit status.

        The listener has held the port until now, and closes with the change.
        """
        host, port = listener.getsockname()[:2]
        flags = _ENGINES[self.engine]
        chosen = {
            "--served-model-name": name,
            "--host": host,
            "--port": port,
            flags.tensor_parallel: self.tensor_parallel,
            flags.context: self.context,
        }
        environment = dict(os.environ)
        if self.key and self.engine == "vllm":
            environment["VLLM_API_KEY"] = self.key
        elif self.key:
            chosen["--config"] = _settings_file({"api-key": self.key})
        given = [str(word) for pair in chosen.items() if pair[1] is not None for word in pair]
        command = [self._program(), "serve", str(export), *given, *self.further]
        log.notice(f"Starting {self.engine} for {url_of(listener)}/v1: {shlex.join(command)}")
        os.execve(command[0], command, environment)


def _settings_file(settings: dict[str, str]) -> Path:
    """SGLang reads no key from the environment, and a file only if its name ends in .yaml.

    The link leads to the file in this process alone, so the key never reaches the disk.
    """
    file = file_in_memory(json.dumps(settings).encode())
    link = home() / "cache" / f"descriptor-{file.name}.yaml"
    link.parent.mkdir(parents=True, exist_ok=True)
    if not link.is_symlink():
        link.symlink_to(file)
    return link
