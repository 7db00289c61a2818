"""The home's disk is full, or read-only."""

import shutil

import pytest

from localmla.tui.chats.chat import Chat, Message
from localmla.tui.chats.history import FILE_NAME
from tests.app.window import stored
from tests.faults import disk as disks
from tests.faults.forked import SHARES_FORKS, forked
from tests.faults.making import model_files, prepare
from tests.faults.support import NAME, RUN, content, seeded, worked
from tests.support.fake_server import Server
from tests.support.terminal import Terminal

pytestmark = [
    SHARES_FORKS,
    pytest.mark.skipif(not disks.is_possible(), reason="needs `unshare` to mount a tmpfs"),
]


@pytest.fixture
def disk(home):
    with disks.Disk(home) as mounted:
        yield mounted


@seeded(1)
@pytest.mark.parametrize("way", ["pull", "copy", "quantize into a folder"])
def test_making_a_model_as_the_disk_fills(way, random, calm, source, home, disk):
    """Small files take whole blocks, so the check for space passes and a write fails."""
    files = calm(way).files
    arguments, out = prepare(way, source, home)
    seen = disk.from_outside / out.relative_to(home)
    if out.exists():
        seen.mkdir(parents=True)
    needed, refusals = sum(map(len, files.values())), 0
    disk.leave_free(room := random.randrange(needed // 2, needed))
    while not worked(result := forked(*arguments, on=disk)[0]):
        assert "Free some space" in result.err and refusals < 20
        assert not (seen / "localmla.json").exists() or model_files(seen) == files
        disk.leave_free(room := random.randrange(room, room + needed // 2))
        refusals += 1
    assert refusals and model_files(seen) == files


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_what_is_installed_works_and_the_rest_is_refused(fault, disk, home):
    def localmla(*arguments):
        return forked(*arguments, on=disk)[0]

    answer = localmla(*RUN).json()["text"]
    localmla("cache", "limit", "1GB", "--json").json()
    before = content(disk.from_outside / "models")
    disk.leave_free(0) if fault == "full" else disk.make_read_only()
    assert localmla(*RUN).json()["text"] == answer
    assert localmla(*RUN[:2], "Never asked before. " * 15, *RUN[3:]).json()["completion_tokens"]
    for arguments in (["list"], ["show", NAME], ["verify", NAME], ["pull", NAME], ["cache"]):
        localmla(*arguments, "--json").json()
    refused = [("pull", f"{NAME}:w8a8"), ("cache", "limit", "2GB")]
    for arguments in refused + [("rm", NAME)] * (fault == "read-only"):
        if fault == "full":  # again, since the prefix cache gives up its room
            disk.leave_free(0)
        message = localmla(*arguments).refusal()
        assert ("space" if fault == "full" else "Read-only") in message
    assert content(disk.from_outside / "models").items() >= before.items()
    assert localmla("cache", "--json").json()["limit_bytes"] == 10**9
    if fault == "full":  # both must work, since they are the way out
        localmla("cache", "clear", "--json").json()
        disk.leave_free(0)
        localmla("rm", f"{NAME}:int4", "--json").json()
    disk.mend()
    assert localmla(*RUN).json()["text"] == answer


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_chat_says_why_it_cannot_keep_a_history(fault, disk, home):
    chat = Chat()
    chat.add(Message("user", "Precious"))
    with stored() as history:
        history.save(chat)
    shutil.copy(home / FILE_NAME, disk.from_outside)
    disk.leave_free(0) if fault == "full" else disk.make_read_only()
    with Server() as server, Terminal("--url", server.url, through=disk.entrance) as terminal:
        terminal.wait_for("Check the disk")
    assert (disk.from_outside / FILE_NAME).read_bytes() == (home / FILE_NAME).read_bytes()
