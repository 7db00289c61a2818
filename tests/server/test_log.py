"""What the log says of a request, and what it never says."""

import re

import pytest

from localmla.server import log
from tests.server.support import CHAT, COMPLETIONS, RESPONSES, body_for, until

pytestmark = pytest.mark.xdist_group("port")
SECRET = "xyzzy"
CUSTOM = {"type": "function", "function": {"name": f"{SECRET} {SECRET}"}}


def line_of(port, caplog, route, body):
    caplog.clear()
    port.call(route, body)
    return until(lambda: re.search("POST .*", caplog.text))[0]


def test_progress_counts_and_speeds_are_told(port, caplog, monkeypatch):
    monkeypatch.setattr(log, "PROGRESS_S", 0)
    port.says(SECRET)
    body = {"prompt": SECRET * 300}
    first = line_of(port, caplog, COMPLETIONS, body)
    assert re.search(r"tiny has read \d+ of 1501 prompt tokens at [\d.]+/s", caplog.text)
    assert re.search(r"200 .* tiny: 1501 prompt tokens \(\d cached\) at .*/s, 6 written at ", first)
    assert SECRET not in caplog.text
    assert "(1500 cached)" in line_of(port, caplog, COMPLETIONS, body)


@pytest.mark.parametrize(
    ("route", "fields", "reason"),
    [
        (CHAT, {"model": SECRET}, "its model is not installed"),
        (CHAT, {"mirostat": SECRET}, "`mirostat` is not supported"),
        (CHAT, {"temperature": SECRET}, "`temperature` is not valid"),
        (CHAT, {"temperature": -1}, "a sampling setting"),
        (CHAT, {"logit_bias": {SECRET: 1}}, "`logit_bias` is not valid"),
        (CHAT, {"response_format": {"type": SECRET}}, "`response_format`"),
        (CHAT, {SECRET: 1, "options": {SECRET: 2}}, "do not go together"),
        (CHAT, {"tools": [CUSTOM]}, "tools or format are not valid"),
        (CHAT, {"regex": f"({SECRET}"}, "cannot be enforced"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": SECRET}]}]}, "cannot read"),
        (COMPLETIONS, {"prompt": SECRET * 4000}, "too long (20001 tokens > 16384 maximum)"),
        (COMPLETIONS, {"suffix": SECRET}, "fill-in-the-middle"),
        (RESPONSES, {"previous_response_id": SECRET}, "not kept"),
    ],
)
def test_a_refusal_has_its_reason_and_none_of_the_request(port, caplog, route, fields, reason):
    line = line_of(port, caplog, route, {**body_for(route, SECRET), **fields})
    assert "Refused: " in line and reason in line and SECRET not in caplog.text
