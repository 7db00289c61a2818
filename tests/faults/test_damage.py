"""Each stored file is cut short, or has a bit flipped."""

import json
import shutil

import pytest

from localmla.errors import ResourceError
from localmla.store.home import Slot
from localmla.tui.chats.attachments import Attachment
from localmla.tui.chats.chat import Chat, Draft, Message
from localmla.tui.chats.history import FILE_NAME
from tests.app.window import stored
from tests.faults.forked import SHARES_FORKS, Kill, forked
from tests.faults.making import model_files, prepare
from tests.faults.support import NAME, RUN, content, cut, flip, listed, seeded, worked
from tests.support.cli import localmla_here

pytestmark = SHARES_FORKS


def each_damaged(folder, random):
    """Yields with one file damaged. In between, the folder becomes as it was."""
    whole = content(folder)
    for name in sorted(name for name in whole if whole[name]):
        damage = random.choice([cut, flip])
        shutil.rmtree(folder)
        for other, data in whole.items():
            (folder / other).parent.mkdir(parents=True, exist_ok=True)
            (folder / other).write_bytes(damage(data, random) if other == name else data)
        print(damage.__name__, name)
        yield name


@seeded(1)
def test_an_installed_model(random, calm):
    localmla_here("pull", NAME, "--json").json()
    for name in each_damaged(Slot(NAME).folder, random):
        assert listed("installed") == [NAME]
        for arguments in (RUN, ("show", NAME), ("plan", NAME, "--device", "cpu"), ("pull", NAME)):
            worked(localmla_here(*arguments))
        checked = localmla_here("verify", NAME)
        if name not in ("README.md", "localmla.json"):  # which have no checksum that counts
            assert f"{name} is changed" in checked.refusal()
        worked(checked)
    localmla_here("rm", NAME, "--json").json()
    localmla_here("pull", NAME, "--json").json()
    assert content(Slot(NAME).folder) == calm("pull").files


@pytest.mark.parametrize("name", ["model-00001-of-00001.safetensors", "localmla.json"])
def test_pull_does_not_call_a_truncated_model_ready(name):
    localmla_here("pull", NAME, "--json").json()
    (path := Slot(NAME).folder / name).write_bytes(path.read_bytes()[:-10])
    assert f"localmla rm {NAME}:int4" in localmla_here("pull", NAME).refusal()


def test_verify_names_a_file_that_was_added():
    localmla_here("pull", NAME, "--json").json()
    for harmless in ("notes.txt", ".DS_Store"):
        (Slot(NAME).folder / harmless).touch()
    assert "notes.txt" in localmla_here("verify", NAME).err
    assert localmla_here("verify", NAME, "--json").json()["ok"]
    (Slot(NAME).folder / "chat_template.jinja").write_text("It is obeyed.")
    checked = localmla_here("verify", NAME, "--json")
    assert checked.status == 1
    assert json.loads(checked.out)["problems"] == {"chat_template.jinja": "added"}


@seeded(1)
@pytest.mark.parametrize("way", ["pull", "quantize"])
def test_unfinished_work(way, random, calm, source, home):
    """Damage must not get into the result, whose checksums would then vouch for it."""
    files, steps = calm(way)
    arguments, out = prepare(way, source, home)
    commits = [n for n, step in enumerate(steps) if "os.rename" in step and "journal" in step]
    forked(*arguments, kill=Kill(random.choice(commits[3:6]) + 1))
    for _ in each_damaged(home, random):
        localmla_here(*arguments).json()
        assert model_files(out) == files


@seeded(1)
def test_a_kept_source(random, home):
    localmla_here("pull", NAME, "--keep-source", "--json").json()
    for _ in each_damaged(Slot(NAME).kept_source(), random):
        if worked(localmla_here("pull", f"{NAME}:none")):
            localmla_here("rm", f"{NAME}:none", "--json").json()
    assert localmla_here("verify", NAME).status == 0


@seeded(1)
def test_the_prefix_cache(random, home):
    answer = localmla_here(*RUN).json()["text"]
    for _ in each_damaged(home / "cache", random):
        localmla_here("cache", "--json").json()
        assert localmla_here(*RUN).json()["text"] == answer
    localmla_here("cache", "limit", "1GB", "--json").json()
    (path := home / "prefix-cache.json").write_bytes(flip(path.read_bytes(), random))
    worked(localmla_here("cache"))
    assert localmla_here(*RUN).json()["text"] == answer


def flip_in_use(data, random):
    """Most of a database is unused, and zero."""
    place = random.choice([place for place, octet in enumerate(data) if octet])
    return data[:place] + flip(data[place : place + 1], random) + data[place + 1 :]


@seeded(1)
def test_the_prefix_caches_index(random, home):
    localmla_here(*RUN).json()
    [path] = home.glob("cache/*/index.sqlite")
    whole = path.read_bytes()
    for _ in range(15):
        for arguments in (["limit", "1b"], ["clear"]):
            path.write_bytes(flip_in_use(whole, random))
            localmla_here("cache", *arguments, "--json").json()


@seeded(1)
@pytest.mark.parametrize("damage", [cut, flip_in_use])
def test_the_history(damage, random, home):
    """What is read is fit to be drawn and sent, or else the error names the file."""
    chat = Chat()
    for role in ("user", "assistant") * 2:
        files, details = (Attachment("a.txt", "b"),), {"knobs": {"top_k": 2}}
        chat.add(Message(role, "Hi", files, parent=chat.leaf, details=details))
    with stored() as history:
        history.save(chat)
        history.set_knobs(NAME, {"temperature": 0.5})
        history.set_draft("window", Draft("unsent", files))
    whole = (path := home / FILE_NAME).read_bytes()
    for _ in range(20 if damage is cut else 200):
        path.write_bytes(damage(whole, random))
        try:
            with stored() as history:
                drafts, knobs = history.drafts().values(), history.knobs(NAME)
                texts = [*history.questions(9), *(draft.text for draft in drafts)]
                texts += [summary.title for summary in history.search()]
                if (latest := history.latest()) and latest.branch():
                    texts += [message.content for message in latest.prompt()]
                    history.save(latest, latest.branch())
                assert isinstance(knobs, dict) and all(isinstance(text, str) for text in texts)
        except ResourceError as error:
            assert str(path) in str(error)
        for log in home.glob(f"{FILE_NAME}-*"):
            log.unlink()
