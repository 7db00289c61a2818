"""A pull in a process of its own, because quantizing needs torch and every core."""

import asyncio
import contextlib
import json
import os
import sys
from typing import Any

from localmla.errors import InputError, ModelError
from localmla.reporting import Advance, Reporter
from localmla.tui.backends.backend import Agrees

_CHILD = "localmla.tui.backends.puller"


async def pull(name: str, reporter: Reporter, agrees: Agrees) -> None:
    """Cancelling it kills the process. The next pull goes on from there."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", _CHILD, name),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    )
    assert process.stdin and process.stdout and process.stderr
    printed = asyncio.create_task(process.stderr.read())
    try:
        with contextlib.closing(_Tasks(reporter)) as tasks:
            async for line in process.stdout:
                match json.loads(line):
                    case ["error", text]:
                        raise ModelError(text)
                    case ["question", text]:
                        if not await agrees(text):
                            raise InputError("Nothing was downloaded. Choose a model with Ctrl+L.")
                        process.stdin.write(b"\n")
                    case report:
                        tasks.follow(report)
        if status := await process.wait():
            words = (await printed).decode(errors="replace").strip().rpartition("\n")[2]
            cause = words if status > 0 else "it was killed, perhaps for lack of memory"
            raise ModelError(f"The pull has stopped ({cause}). Try again to go on from there.")
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


class _Tasks:
    """Tells our reporter what the child's was told."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._open: dict[int, tuple[contextlib.ExitStack, Advance]] = {}

    def follow(self, report: list[Any]) -> None:
        match report:
            case ["notice", text]:
                self._reporter.notice(text)
            case ["task", key, description, total]:
                stack = contextlib.ExitStack()
                advance = stack.enter_context(self._reporter.task(description, total))
                self._open[key] = stack, advance
            case ["advance", key, amount] if key in self._open:
                self._open[key][1](amount)
            case ["end", key]:
                self._open.pop(key)[0].close()

    def close(self) -> None:
        for stack, _ in self._open.values():
            stack.close()
