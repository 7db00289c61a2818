"""Standard streams that are closed, full or no longer read. `main` treats every command alike."""

import json
import os
import subprocess

import pytest

from tests.support.cli import command, environment
from tests.support.pins import ROOT

MODEL = ROOT / "tests/fixtures/format-2"


def redirected(redirection, *arguments, **streams):
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh", *command(*arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    done = subprocess.run(shell, env=environment(PYTHONUNBUFFERED=""), text=True, **streams)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("arguments", [["list"], ["--help"], ["cache", "--json"]], ids=str)
def test_a_result_that_has_nowhere_to_go(arguments):
    assert redirected(">&-", *arguments) == (0, "", "")
    full = "Error: The output cannot be written: No space left on device. Send it elsewhere.\n"
    assert redirected(">/dev/full", *arguments) == (1, "", full)
    reader, writer = os.pipe()
    os.close(reader)
    assert redirected("", *arguments, stdout=writer) == (1, None, "")
    os.close(writer)


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_an_error_that_has_nowhere_to_go_keeps_its_status_and_stays_out_of_the_result(redirection):
    assert redirected(redirection, "show", "no-such-model") == (1, "", "")
    assert redirected(redirection, "no-such-command") == (2, "", "")


def test_notices_that_cannot_be_shown_stop_no_work(home):
    home.mkdir()
    (home / "models.toml").write_text("[mine]")
    status, out, _ = redirected("2>/dev/full", "list", "--json")
    assert status == 0 and json.loads(out)["available"]


def test_a_model_answers_with_no_input_and_no_standard_error():
    status, out, _ = redirected("<&- 2>&-", "run", MODEL, "Hi", "--max-tokens", 3, "--json")
    assert status == 0 and json.loads(out)["completion_tokens"] == 3
