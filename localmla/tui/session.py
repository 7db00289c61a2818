"""What a window does, apart from how it looks: one model, one chat, and one reply at a time."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from localmla.chat.request import PromptTooLongError
from localmla.chat.updates import Done, Reasoning, Scores, Text
from localmla.errors import InputError, LocalmlaError, ResourceError
from localmla.reporting import Advance, Reporter
from localmla.tui.autosave import Autosave
from localmla.tui.backends.backend import Agrees, Backend, Profile, Readings
from localmla.tui.chats.chat import EDITED, Chat, Draft, Message
from localmla.tui.chats.history import History
from localmla.tui.chats.knobs import Values
from localmla.tui.meter import Meter

DELETED_ELSEWHERE = "That chat was deleted in another window. This is a new one."
_STAYS_FULL = "The context is full, and nothing was sent. Ctrl+N starts afresh."
_REFILL = 0.6  # of the context, once turns are left out: room for more, with one prefix to reuse


@dataclass(eq=False)
class Task:
    description: str
    total: float
    done: float = 0
    began_s: float = field(default_factory=time.monotonic)


class Activity(Reporter):
    """What a pull or a load is doing, for the next frame to show."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.notices: list[str] = []

    def notice(self, text: str) -> None:
        self.notices.append(text)

    @contextlib.contextmanager
    def task(self, description: str, total: float) -> Iterator[Advance]:
        self.tasks.append(task := Task(description, total))
        try:
            yield lambda amount: setattr(task, "done", task.done + amount)
        finally:
            self.tasks.remove(task)


class Turn(NamedTuple):
    question: Message | None  # none for another try at an old one
    reply: Message
    former_leaf: str | None
    continued: Message | None = None  # a copy of the reply that this goes on from, as it was

    @property
    def has_grown(self) -> bool:
        if self.continued:
            return self.reply.content != self.continued.content
        return bool(self.reply.content or self.reply.reasoning)


class Questions(NamedTuple):
    """That a session may have to put to its user."""

    download: Agrees
    skip_oldest: Agrees


class Session:
    def __init__(self, backend: Backend, history: History, meter: Meter) -> None:
        self.backend, self.history, self.chat, self.meter = backend, history, Chat(), meter
        self.activity = Activity()
        self.model = ""
        self.coming = ""  # the model that is being pulled or loaded
        self.profile: Profile | None = None
        self.readings = Readings()
        self.chosen: Values = {}
        self.flags: Values = {}  # knobs from the command line, which win until one is turned
        self.turn: Turn | None = None
        self.wants_scores = False
        self.warn: Callable[[str], None] = self.activity.notice
        self.autosave = Autosave(self.save)
        self._loading = asyncio.Lock()

    @property
    def is_loading(self) -> bool:
        return self._loading.locked()

    @property
    def context(self) -> int | None:
        return self.readings.context or (self.profile.context if self.profile else None)

    async def load(self, name: str, questions: Questions) -> None:
        async with self._loading:
            if not (name == self.model and self.backend.is_loaded):
                await self._load(name, questions)

    async def use(self, backend: Backend) -> None:
        """In place of the last one, and with no model yet."""
        async with self._loading:
            former, self.backend = self.backend, backend
            self.model, self.profile, self.readings = "", None, Readings()
            await former.close()

    async def read(self) -> None:
        if self.backend.is_loaded and (profile := self.profile):
            with contextlib.suppress(LocalmlaError):  # a reply will say what is wrong
                readings = await self.backend.readings()
                if self.profile is profile:
                    self.readings = readings

    def choose(self, chosen: Values) -> None:
        self.chosen, self.flags = chosen, {}
        self.backend.retune(chosen)
        with self.storing():
            self.history.set_knobs(self.model, chosen)

    def open(self, chat: Chat) -> None:
        self.chat, branch = chat, chat.branch()
        self.meter.recall(branch[-1].details if branch else {})

    def set_system(self, text: str) -> None:
        self.chat.system = text
        with self.storing():
            self.history.set_system(self.chat.id, text)

    def ask(self, draft: Draft, in_place_of: Message | None) -> Turn:
        chat = self.chat
        parent = in_place_of.parent if in_place_of else chat.leaf
        question = Message("user", draft.text, draft.attachments, parent=parent)
        return self._begin(question, self._blank_reply(question.id, parent))

    def ask_again(self, message: Message) -> Turn:
        """Another try at a reply, or one for a question."""
        if message.role == "user":
            return self._begin(None, self._blank_reply(message.id, message.id))
        return self._begin(None, self._beside(message))

    def go_on(self, reply: Message) -> Turn:
        """In place, unless later messages answer the reply as it is."""
        continued = replace(reply)
        if reply.id in self.chat.children():
            reply = self._beside(reply, content=reply.content, reasoning=reply.reasoning)
        reply.ending = None
        return self._begin(None, reply, continued)

    def rewrite(self, reply: Message, text: str) -> None:
        """The user's own version of a reply, as a new branch."""
        own = self._beside(reply, content=text, reasoning=reply.reasoning)
        own.model, own.ending, own.details = reply.model, "stop", {EDITED: True}
        self.chat.add(own)
        self.open(self.chat)
        self.save()

    async def write(self, turn: Turn, questions: Questions) -> None:
        """If it fails or is cancelled before its first word, the turn leaves the chat."""
        reply, chat = turn.reply, self.chat
        was_in_history = not chat.is_deleted
        try:
            self._stop_if_deleted(reply)
            async with self._loading:
                if not self.backend.is_loaded:
                    await self._load_again(self.model or reply.model, questions)
            await self._write_within_context(turn, questions)
        except (LocalmlaError, asyncio.CancelledError) as error:
            reply.ending = "error" if isinstance(error, LocalmlaError) else "stopped"
            raise
        finally:
            reply.details = {**self.meter.details(), "knobs": dict(self.chosen)}
            if turn.continued and turn.continued.is_edited:
                reply.details[EDITED] = True
            self.autosave.now()
            is_in_vain = bool(turn.continued) or reply.ending in ("error", "stopped")
            went_with_chat = chat.is_deleted and was_in_history
            if is_in_vain and not (turn.has_grown or went_with_chat):
                self._take_back(turn)
            self.turn = None

    async def delete(self, key: str, successor: Chat | None = None) -> None:
        """It runs to its end even if the caller is cancelled."""
        from localmla.engine.cache.disk.store import forget_chat

        def delete_everywhere() -> None:
            try:
                forget_chat(key)  # first, so that after a kill the chat is there to delete again
            finally:
                self.history.delete(key)

        if key == self.chat.id:
            self.open(successor or Chat())
        with self.storing():
            await asyncio.to_thread(delete_everywhere)

    def delete_message(self, message: Message) -> None:
        """Of the open chat, which must have others."""
        chat = self.chat
        self.save()
        with self.storing():
            if message.id in chat.messages:
                self.history.delete_message(chat, message)
            self.open(chat)

    async def wipe(self, key: str) -> None:
        """Takes a deleted message's copies off the disk, with the rest of its chat's prefixes."""
        await self.forget_prefixes(key)
        with self.storing():
            await asyncio.to_thread(self.history.wipe)

    async def forget_prefixes(self, key: str) -> None:
        """Of a chat that has gone: the cache on disk holds its tokens."""
        from localmla.engine.cache.disk.store import forget_chat

        with self.storing():
            await asyncio.to_thread(forget_chat, key)

    def save(self) -> None:
        if self.chat.messages:
            with self.storing():
                self.history.save(self.chat, [self.turn.reply] if self.turn else [])

    @contextlib.contextmanager
    def storing(self) -> Iterator[None]:
        """A full disk need not end a conversation, and the next save makes up for this one."""
        try:
            yield
        except ResourceError as error:
            self.warn(str(error))

    def _stop_if_deleted(self, reply: Message) -> None:
        if self.chat.is_deleted:
            raise InputError(DELETED_ELSEWHERE)
        if reply.id not in self.chat.messages:
            raise InputError("That reply was deleted in another window.")

    async def _load_again(self, name: str, questions: Questions) -> None:
        """A message does not undo `localmla rm` with a download."""
        if self.profile and not await self.backend.has(name):
            raise InputError(f"{name} has been removed. Choose a model with Ctrl+L.")
        await self._load(name, questions)

    async def _load(self, name: str, questions: Questions) -> None:
        """The last model gives way only once this one is on disk."""
        self.coming, former = name, (self.model, self.profile)
        try:
            if not self.backend.is_loaded:
                self.model, self.profile = name, None
            try:
                await self.backend.fetch(name, self.activity, questions.download)
            except BaseException:
                self.model, self.profile = former
                raise
            self.model, self.profile, self.readings = name, None, Readings()
            self.profile = profile = await self.backend.load(name, self.activity)
        finally:
            self.coming = ""
        self.model, self.chosen = profile.name, {}
        with self.storing():
            kept = {**self.history.knobs(profile.name), **self.flags}
            self.chosen = {knob: value for knob, value in kept.items() if knob in profile.knobs}
            self.history.prefer(model_preference(self.backend), profile.name)

    def _blank_reply(self, parent: str, after: str | None) -> Message:
        """It does without the same turns as the last reply up to `after`."""
        skipped = last.skipped if (last := self.chat.last_reply(after)) else 0
        return Message("assistant", model=self.model, skipped=skipped, parent=parent)

    def _beside(self, reply: Message, content: str = "", reasoning: str = "") -> Message:
        sibling = Message("assistant", content, reasoning=reasoning, model=self.model)
        sibling.skipped, sibling.parent = reply.skipped, reply.parent
        return sibling

    def _begin(
        self, question: Message | None, reply: Message, continued: Message | None = None
    ) -> Turn:
        self.turn = turn = Turn(question, reply, self.chat.leaf, continued)
        for message in filter(None, (question, reply)):
            self.chat.add(message)
        self.meter.start()
        self.save()
        return turn

    def _take_back(self, turn: Turn) -> None:
        chat, reply = self.chat, turn.reply
        if (was := turn.continued) and was.id == reply.id:
            reply.ending, reply.details = was.ending, was.details
            reply.model, reply.skipped = was.model, was.skipped
            self.open(chat)
            self.save()
            return
        messages = list(filter(None, (turn.question, reply)))
        for message in messages:
            chat.messages.pop(message.id, None)
        if turn.former_leaf in chat.messages:
            chat.leaf = turn.former_leaf
        else:  # there was none, or another window has deleted it
            chat.go_below(None)
        self.open(chat if chat.messages else Chat(system=chat.system))
        with self.storing():
            self.history.forget(chat, messages)

    async def _write_within_context(self, turn: Turn, questions: Questions) -> None:
        agreed = False
        if turn.continued and turn.continued.ending == "context" and self.chat.skip_oldest(_REFILL):
            agreed = await questions.skip_oldest("The reply has filled the context.")
            if not agreed:
                raise InputError(_STAYS_FULL)
        while True:
            try:
                return await self._stream(turn)
            except PromptTooLongError as error:
                problem, share = str(error), _REFILL
                if count := error.prompt_tokens:
                    size = f"{'about ' * error.is_estimate}{count:,} tokens"
                    problem = f"That is {size}, and the context holds {error.context:,}."
                    share *= error.context / count
            if turn.has_grown or not self.chat.skip_oldest(share):
                raise InputError(f"The message is too long. {problem} Shorten it.")
            if not (agreed := agreed or await questions.skip_oldest(problem)):
                raise InputError(_STAYS_FULL)

    async def _stream(self, turn: Turn) -> None:
        reply = turn.reply
        reply.model = self.model
        # With chances for only its end, the view of tokens would hide the rest of a reply.
        keeps_scores = not turn.continued or len(reply.scores) > 0
        self.meter.start()
        updates = self.backend.reply(self.chat, self.chosen, self.wants_scores)
        async with contextlib.aclosing(updates):
            async for update in updates:
                self._stop_if_deleted(reply)
                self.meter.add(update)
                self.autosave.soon()
                match update:
                    case Text():
                        reply.content += update.text
                    case Reasoning():
                        reply.reasoning += update.text
                    case Scores() if keeps_scores:
                        reply.scores.extend(update.tokens)
                    case Done(looped=True):
                        reply.ending = "looped"
                    case Done(reason="length"):
                        used = self.meter.context_tokens or 0
                        is_full = self.context is not None and used >= self.context
                        reply.ending = "context" if is_full else "length"
                    case Done():
                        reply.ending = "stop"


def model_preference(backend: Backend) -> str:
    """Under this name, the history keeps the model that was used last."""
    return f"model {backend.url}".strip()
