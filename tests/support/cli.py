"""Runs the command as a user does."""

import contextlib
import io
import json
import os
import subprocess
import sys
from typing import NamedTuple
from unittest import mock


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refusal(self):
        """The message of a command that failed cleanly."""
        assert self.status != 0 and "Traceback" not in self.err and not self.out, self
        return self.err


def environment(home=None, **variables):
    own = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return {**own, **({"LOCALMLA_HOME": str(home)} if home else {}), **variables}


def command(*arguments):
    return [sys.executable, "-m", "localmla", *map(str, arguments)]


def localmla(*arguments, piped=b"", home=None, timeout_s=300, **variables):
    done = subprocess.run(
        command(*arguments),
        input=piped,
        capture_output=True,
        env=environment(home, **variables),
        timeout=timeout_s,
    )
    return Result(done.returncode, done.stdout.decode(), done.stderr.decode())


def localmla_here(*arguments):
    """The same within this process, which spares the seconds that torch takes to import."""
    from localmla.cli.main import main

    out, err, status = io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace"), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["localmla", *map(str, arguments)]),
        mock.patch.object(sys, "stdin", None),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as ending:
            status = ending.code
    out.seek(0)
    return Result(status, out.read(), err.getvalue())
