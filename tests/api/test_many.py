"""`chat_many`."""

import pytest

import localmla
from tests.chat.test_python import at_step

SAMPLED = {"max_tokens": 8, "temperature": 0.3, "seed": 3}


def asking(count):
    return [[{"role": "user", "content": f"Question {n}? " * (1 + n)}] for n in range(count)]


def test_replies_share_steps_and_are_those_of_a_loop(model, monkeypatch):
    alone = [model.chat(each, **SAMPLED).reply() for each in asking(8)]
    steps = at_step(model, monkeypatch, 0, None)
    together = model.chat_many(iter(asking(8)), **SAMPLED)
    assert [(each.text, each.prompt_tokens) for each in together] == [
        (each.text, each.prompt_tokens) for each in alone
    ]
    assert len({each.text for each in alone}) > 1
    assert len(steps) < sum(each.completion_tokens for each in alone) / 2
    assert model.chat_many([]) == []


def test_those_that_fail_lose_no_other_and_are_logged(model, caplog):
    first, last = asking(2)
    too_long = [{"role": "user", "content": "x" * model.context}]
    replies = model.chat_many([first, too_long, "Hello", [{"role": "me"}], last], max_tokens=3)
    assert [each.finish_reason for each in replies] == ["length", *["error"] * 3, "length"]
    assert [each.error is None for each in replies] == [True, False, False, False, True]
    assert "the context holds 1024" in str(replies[1].error) and replies[1].text == ""
    assert "3 of 5 replies have failed" in caplog.text


def test_a_step_that_fails_ends_only_the_replies_in_it(model, monkeypatch):
    runner, launches = model._engine.runner, []
    launch = runner.launch

    def failing(step):
        launches.append(step)
        if len(launches) == 3:
            raise localmla.ResourceError("The disk is silent.")
        return launch(step)

    monkeypatch.setattr(runner, "launch", failing)
    replies = model.chat_many(asking(6), max_tokens=8)
    assert str(replies[0].error) == "The disk is silent."
    assert [each.completion_tokens for each in replies[4:]] == [8, 8]


def test_ctrl_c_frees_every_slot_and_close_keeps_what_is_finished(folder, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    with localmla.load(folder, device="cpu", threads=1, context=512, batch=2) as model:
        at_step(model, monkeypatch, 3, interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.chat_many(asking(4), max_tokens=4)
        assert not (model._engine.load().running or model._engine.load().waiting)
        at_step(model, monkeypatch, 7, model.close)
        replies = model.chat_many(asking(6), max_tokens=4)
    assert replies[0].finish_reason == "length" and "closed" in str(replies[-1].error)


def test_the_bar_is_drawn_only_on_a_terminal(model, monkeypatch, capsys):
    model.chat_many(asking(2), max_tokens=1)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    model.chat_many(asking(2), max_tokens=1, progress=False)
    assert capsys.readouterr() == ("", "")
    model.chat_many(asking(2), max_tokens=1)
    out, err = capsys.readouterr()
    assert not out and "2/2" in err


@pytest.mark.parametrize("mistake", [["Hello", "Hi"], asking(1)[0], "Hello", None], ids=str)
def test_prompts_or_one_conversation_are_refused(model, mistake):
    with pytest.raises(localmla.InputError, match="each a list of messages"):
        model.chat_many(mistake)
