"""The command in a process that can be killed. It is forked from one that has imported torch."""

import contextlib
import gc
import importlib
import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import pytest
from huggingface_hub import constants

from tests.faults import disk
from tests.support.cli import Result, environment

SHARES_FORKS = pytest.mark.xdist_group("forks")  # so that only one worker starts their server
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        __name__,
        "huggingface_hub.hf_api",
        *(f"localmla.{name}" for name in ("cli.main", "chat.chat", "engine.startup")),
        *(f"localmla.{name}" for name in ("quant.pipeline", "store.streaming")),
    ]
)
_CHANGES = {"os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "sqlite3.connect"}
_PATIENCE_S = 300


class Kill(NamedTuple):
    """A step is a change to a file. Counting them finds moments that a clock would never hit."""

    step: int
    delay_s: float = 0
    signal: int = signal.SIGKILL

    @classmethod
    def at_random(cls, random, steps):
        delay_s = random.choice([0, 0, random.uniform(0, 0.01)])
        return cls(random.randrange(steps), delay_s, random.choice([9, 9, 9, signal.SIGINT]))


def forked(*arguments, kill=None, on=None):
    """Its result, and the steps that it began. It sees the disk that it is `on`."""
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, name) for name in ("out", "err", "steps")]
        work = list(map(str, arguments)), environment(), logs, kill, on and on.holder.pid
        process = _FORKS.Process(target=_run, args=work)
        process.start()
        try:
            process.join(_PATIENCE_S)
            assert process.exitcode is not None, "it hangs"
        finally:
            if process.exitcode is None:
                process.kill()
        out, err, steps = (log.read_text() for log in logs)
    return Result(process.exitcode, out, err), steps.splitlines()


def _run(arguments, variables, logs, kill, holder):
    from localmla.cli.main import main

    gc.freeze()  # or a collection would copy every page
    out, err, steps = (os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND) for log in logs)
    os.dup2(out, 1)
    os.dup2(err, 2)
    if holder:
        disk.join(holder)
    os.environ.clear()
    os.environ.update(variables)
    importlib.reload(constants)  # which reads the hub's address
    numbers = itertools.count()

    def count(event, details):
        if event in _CHANGES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)):
            os.write(steps, f"{event} {details[0]}\n".encode())
            if kill and next(numbers) == kill.step:
                _send(kill)

    sys.argv, sys.dont_write_bytecode = ["localmla", *arguments], True
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
    sys.addaudithook(count)
    try:
        main()
    finally:
        with contextlib.suppress(KeyboardInterrupt):  # one that comes late is not the command's
            signal.signal(signal.SIGINT, signal.SIG_IGN)


def _send(kill):
    if kill.delay_s:
        threading.Timer(kill.delay_s, os.kill, (os.getpid(), kill.signal)).start()
    else:
        os.kill(os.getpid(), kill.signal)
