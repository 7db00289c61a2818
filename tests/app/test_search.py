"""A search shows the words that it has found, and opens at them."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from localmla.tui.chats.chat import Chat, Message
from localmla.tui.chats.history import History
from localmla.tui.chats.search import best_span, spans_of
from tests.app.window import stored, window
from tests.support.app_backend import Scripted

FILLER = "".join(f"Line {n} of the reply.\n\n" for n in range(60))


def save_two_branches():
    chat, question = Chat(), Message("user", "Tell me a story")
    chat.add(question)
    for text in f"{FILLER}Then the **Große** Igel woke.\n\n{FILLER}", "A story of an Igel.":
        chat.add(Message("assistant", text, ending="stop", parent=question.id))
    with stored() as history:
        history.save(chat)


@pytest.mark.anyio
async def test_words_in_another_branch_are_shown_and_opened_at():
    save_two_branches()
    async with window(Scripted()) as w:
        await w.press("ctrl+o")
        await w.paste("igel GROSSE")
        await w.sees("(another branch) …")
        assert w.style_of("Große").underline and not w.style_of("woke").underline
        await w.press("enter")
        await w.sees("Then the Große Igel woke.")
        assert w.style_of("Große").reverse and w.style_of("Igel").reverse
        assert not w.style_of("woke").reverse
        await w.press("escape")
        assert not w.style_of("Igel").reverse
        await w.say("And then?")
        assert "Große" in w.session.backend.asked[0][0][1][1]


@pytest.mark.anyio
async def test_enter_straight_after_the_words_opens_what_they_find(monkeypatch):
    save_two_branches()
    (latest := Chat()).add(Message("user", "Something else"))
    with stored() as history:
        history.save(latest)
    async with window(Scripted()) as w:
        await w.press("ctrl+o")
        await w.sees("2 chats")
        search = History.search  # of a long history, it takes a while
        monkeypatch.setattr(History, "search", lambda *given: time.sleep(0.3) or search(*given))
        await w.rattle(*"igel", "enter")
        await w.until(lambda: w.session.chat.messages)
        assert w.session.chat.title == "Tell me a story"


def test_the_branch_in_view_comes_first():
    save_two_branches()
    with stored() as history:
        [found] = history.search("igel")
        assert (found.match.excerpt, found.match.is_in_view) == ("A story of an Igel.", True)
        assert history.search()[0].match is None


@given(st.text("aßSİ\n."), st.text("aßsİ.*", min_size=1), st.text("aßS "))
def test_a_span_holds_its_word_however_the_letters_fold(before, word, after):
    text = before + word + after
    for start, end in [*spans_of(text, word), best_span(text, word)]:
        assert word.casefold() in text[start:end].casefold()
        assert word.casefold() not in text[start + 1 : end - 1].casefold()
