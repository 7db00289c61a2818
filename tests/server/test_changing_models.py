"""Models that are removed, replaced or changed under a running server."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from localmla.checkpoint.manifest import MANIFEST
from localmla.engine.options import Options
from localmla.reporting import Reporter
from localmla.server.names import Names
from localmla.worker import Worker
from tests.server.support import CHAT, COMPLETIONS, body_for, held, running, until, who
from tests.support import tiny
from tests.support.cli import localmla_here

pytestmark = pytest.mark.xdist_group("port")


def install(home, name, scheme="int4"):
    (folder := home / "models" / name / scheme).mkdir(parents=True, exist_ok=True)
    (folder / MANIFEST).write_text('{"another": "model"}')


def test_after_rm_and_pull_the_new_model_answers_by_every_name(tiny_chat, tmp_path):
    other = shutil.copytree(tiny_chat, tmp_path / "other")
    tiny.change_json(other / "tokenizer_config.json", chat_template="ab")
    assert localmla_here("pull", tiny_chat, "--name", "mine").status == 0
    options = Options("cpu", 1, context=256)
    names = Names("mine", [("fast", "mine"), ("gpt-*", None)])
    with running(names, lambda path: Worker.start(path, options, Reporter())) as port:

        def prompt_tokens(model):
            return port.json(CHAT, {**body_for(CHAT), "model": model})["usage"]["prompt_tokens"]

        assert prompt_tokens("mine") > 20
        assert localmla_here("rm", "mine").status == 0
        assert localmla_here("pull", other, "--name", "mine").status == 0
        assert [prompt_tokens(name) for name in ("mine", "", "fast", "gpt-4o")] == [3] * 4


def test_a_removed_model_is_not_listed_and_no_other_answers_for_it(serve, home):
    port = serve("one", [("fast", "one"), ("t*", None)])
    assert who(port, "") == "one"
    for name in ("one", "broken"):
        shutil.rmtree(home / "models" / name)
    for name in ("", "one", "fast", "tall"):
        message = port.call(COMPLETIONS, {"model": name, "prompt": "a"}).refusal(404)
        assert "'one' is not installed" in message
    assert [card["id"] for card in port.json("/v1/models")["data"]] == ["two"]

    install(home, "one", "w8a8")
    assert port.json(COMPLETIONS, {"model": "fast", "prompt": "a"})["model"] == "one:w8a8"


def test_the_served_model_outlasts_a_second_scheme_of_its_name(serve, home):
    install(home, "three", "w8a8")
    port = serve("three")
    install(home, "three", "nf4")
    assert port.json(COMPLETIONS, {"model": "three", "prompt": "a"})["model"] == "three:w8a8"


def test_a_served_folder_is_loaded_again_only_when_its_model_changes(serve, tiny_chat):
    port = serve(str(tiny_chat))
    who(port, "")
    (tiny_chat / "notes.md").write_text("No part of the model.")
    assert who(port, "") and len(port.workers) == 1
    (tiny_chat / "chat_template.jinja").write_text("{{ messages }}")
    assert port.json("/v1/models/tiny")["max_model_len"] is None
    assert who(port, "") and len(port.workers) == 2


def test_a_served_link_is_followed_to_its_new_folder(serve, tiny_chat, tmp_path):
    for name in ("old", "new"):
        shutil.copytree(tiny_chat, tmp_path / name / "model")
    (link := tmp_path / "latest").symlink_to(tmp_path / "old" / "model")
    port = serve(str(link))
    assert who(port, "") == "old"
    link.unlink()
    link.symlink_to(tmp_path / "new" / "model")
    assert who(port, "") == "new"


def test_a_running_reply_finishes_on_the_weights_that_began_it(serve, home):
    old = held(port := serve())
    with ThreadPoolExecutor(2) as clients:
        replies = [clients.submit(who, port, "one")]
        until(lambda: old.open_asks)
        install(home, "one")
        replies.append(clients.submit(who, port, "one"))
        until(lambda: port.sequences("waiting") + old.open_asks == 2)
        old.holds, was = False, (old.alive, old.open_asks)
    assert was == (True, 1)
    assert [reply.result() for reply in replies] == ["one", "one"] and len(port.workers) == 2
