"""What changes the open chat: a message is sent, edited or deleted, and a reply is written."""

import asyncio
import contextlib
import functools
from collections.abc import Callable

from textual.worker import Worker, WorkerCancelled

from localmla.errors import LocalmlaError
from localmla.tui.chats.chat import Chat, Draft, Message
from localmla.tui.screens.main.typed import action_for, hint_for
from localmla.tui.screens.main.view import ChatView
from localmla.tui.session import Turn
from localmla.tui.widgets.transcript import Transcript


class Replies:
    def __init__(self, view: ChatView, choose_model: Callable[[], object]) -> None:
        self._view, self._choose_model = view, choose_model
        self._session, self._composer = view.session, view.composer
        self._writer: Worker[None] | None = None

    async def send(self, text: str) -> None:
        view, composer = self._view, self._composer
        draft = Draft(text.strip("\n") if text.strip() else "", composer.attachments)

        def begin() -> Turn:
            turn = self._session.ask(draft, composer.edited)
            composer.take(text)
            return turn

        if (edited := composer.edited) and edited.role == "assistant":
            if draft.text and self._is_free():
                self._take_words(text)
                if draft.text != edited.content.strip("\n"):
                    self._session.rewrite(edited, draft.text)
                view.show_afresh()
        elif action := action_for(text):
            self._take_words(text)
            await view.run_action(action)
        elif hint := hint_for(text):
            view.complain(hint, is_hint=True)
        elif any(draft):
            self._start(begin)

    async def change(self, wanted: Transcript.Wanted) -> None:
        view, session, target = self._view, self._session, wanted.target
        if wanted.deed == "delete":
            view.run_worker(self._delete(target), group="delete")
            return
        await self.stop()
        if target.id not in session.chat.messages:
            return
        if wanted.deed == "edit":
            self._composer.begin_edit(target, target.draft)
        elif wanted.deed == "regenerate":
            self._start(lambda: session.ask_again(target))
        elif wanted.deed == "branch":
            session.chat.switch(target, wanted.step)
            session.open(session.chat)
            session.save()
            view.show()
            view.transcript.action_choose(0)
        elif target.role == "assistant" and target.content:
            self._start(lambda: session.go_on(target))
        else:
            view.complain("There is no answer to go on from. Regenerate it.", is_hint=True)

    async def stop(self) -> None:
        if (writer := self._writer) and not writer.is_finished:
            writer.cancel()
            with contextlib.suppress(WorkerCancelled):
                await asyncio.shield(writer.wait())

    def _take_words(self, text: str) -> None:
        """Out of the box. Its files are yet to be sent."""
        files = self._composer.attachments
        self._composer.take(text)
        self._composer.give_back(Draft("", files))

    def _is_free(self) -> bool:
        if self._writer and not self._writer.is_finished:
            self._view.notify("A reply is being written. Esc stops it.", timeout=2)
            return False
        return True

    def _start(self, begin: Callable[[], Turn]) -> None:
        if not self._session.model:
            self._choose_model()
        elif self._is_free():
            work = functools.partial(self._write, begin)
            self._writer = self._view.run_worker(work, group="write")

    async def _write(self, begin: Callable[[], Turn]) -> None:
        view, session, composer = self._view, self._session, self._composer
        chat, edited, turn = session.chat, composer.edited, begin()
        view.show_afresh()
        try:
            await session.write(turn, view.questions)
        except LocalmlaError as error:
            view.fail(error)
            return
        finally:
            if (question := turn.question) and question.id not in session.chat.messages:
                if edited and not chat.is_deleted:
                    composer.begin_edit(edited, question.draft)
                else:
                    composer.give_back(question.draft)
                view.autosave.now()
            if not chat.messages:
                view.run_worker(session.forget_prefixes(chat.id))
            view.show()
            view.read()
        if turn.reply.ending == "context":
            view.complain("The context is full. Send a message to go on without the oldest turns.")
        elif turn.continued and not turn.has_grown:
            hint = "The model has nothing to add. To lead it on, edit the reply's end."
            view.complain(hint, is_hint=True)

    async def _delete(self, message: Message) -> None:
        view, session, composer = self._view, self._session, self._composer
        chat, words = session.chat, f" “{message.title}”" if message.title else ""
        kind = "message" if message.role == "user" else "reply"
        question = f"Delete the {kind}{words}, for good? The rest of the chat stays."
        if not await view.confirm("Delete", question, "Delete", is_asked_for=True):
            return
        await self.stop()
        if chat is not session.chat or message.id not in chat.messages:
            return
        composer.forget(with_edit=bool(composer.edited and composer.edited.id == message.id))
        view.autosave.now()  # the stored draft may still be this message
        if len(chat.messages) > 1:
            session.delete_message(message)
            view.show()
            await session.wipe(chat.id)
        else:
            await session.delete(chat.id, Chat(system=chat.system))
            view.show()
            composer.focus()
