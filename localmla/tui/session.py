"""What a window does, apart from how it looks: one model, one chat, and one reply at a time."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from localmla.chat.request import PromptTooLongError
from localmla.chat.updates import Done, Reasoning, Scores, Text
from localmla.errors import InputError, LocalmlaError, ResourceError
from localmla.reporting import Advance, Reporter
from localmla.tui.autosave import Autosave
from localmla.tui.backends.backend import Agrees, Backend, Profile, Readings
from localmla.tui.chats.chat import Chat, Draft, Message
from localmla.tui.chats.history import History
from localmla.tui.chats.knobs import Values
from localmla.tui.meter import Meter

DELETED_ELSEWHERE = "That chat was deleted in another window. This is a new one."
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
        self.chosen = chosen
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
        return self._begin(question, question.id, chat.messages[parent].skipped if parent else 0)

    def ask_again(self, reply: Message) -> Turn:
        return self._begin(None, reply.parent, reply.skipped)

    async def write(self, turn: Turn, questions: Questions) -> None:
        """If it fails or is cancelled before its first word, the turn leaves the chat."""
        reply, chat = turn.reply, self.chat
        was_in_history = not chat.is_deleted
        try:
            self._stop_if_deleted()
            async with self._loading:
                if not self.backend.is_loaded:
                    await self._load_again(self.model or reply.model, questions)
            await self._write_within_context(reply, questions)
        except (LocalmlaError, asyncio.CancelledError) as error:
            reply.ending = "error" if isinstance(error, LocalmlaError) else "stopped"
            raise
        finally:
            reply.details = {**self.meter.details(), "knobs": dict(self.chosen)}
            self.autosave.now()
            has_failed = reply.ending in ("error", "stopped")
            went_with_chat = chat.is_deleted and was_in_history
            if has_failed and not (reply.content or reply.reasoning or went_with_chat):
                self._take_back(turn)
            self.turn = None

    async def delete(self, key: str) -> None:
        """It runs to its end even if the caller is cancelled."""
        from localmla.engine.cache.disk.store import forget_chat

        def delete_everywhere() -> None:
            try:
                forget_chat(key)  # first, so that after a kill the chat is there to delete again
            finally:
                self.history.delete(key)

        if key == self.chat.id:
            self.open(Chat())
        with self.storing():
            await asyncio.to_thread(delete_everywhere)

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

    def _stop_if_deleted(self) -> None:
        if self.chat.is_deleted:
            raise InputError(DELETED_ELSEWHERE)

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
            kept = self.history.knobs(profile.name)
            self.chosen = {knob: value for knob, value in kept.items() if knob in profile.knobs}
            self.history.prefer(model_preference(self.backend), profile.name)

    def _begin(self, question: Message | None, parent: str | None, skipped: int) -> Turn:
        reply = Message("assistant", model=self.model, skipped=skipped, parent=parent)
        self.turn = turn = Turn(question, reply, self.chat.leaf)
        for message in filter(None, (question, reply)):
            self.chat.add(message)
        self.meter.start()
        self.save()
        return turn

    def _take_back(self, turn: Turn) -> None:
        chat, messages = self.chat, list(filter(None, (turn.question, turn.reply)))
        for message in messages:
            del chat.messages[message.id]
        chat.leaf = turn.former_leaf
        self.open(chat if chat.messages else Chat(system=chat.system))
        with self.storing():
            self.history.forget(chat, messages)

    async def _write_within_context(self, reply: Message, questions: Questions) -> None:
        agreed = False
        while True:
            try:
                return await self._stream(reply)
            except PromptTooLongError as error:
                problem, share = str(error), _REFILL
                if count := error.prompt_tokens:
                    size = f"{'about ' * error.is_estimate}{count:,} tokens"
                    problem = f"That is {size}, and the context holds {error.context:,}."
                    share *= error.context / count
            if reply.content or reply.reasoning or not self.chat.skip_oldest(share):
                raise InputError(f"The message is too long. {problem} Shorten it.")
            if not (agreed := agreed or await questions.skip_oldest(problem)):
                raise InputError("The context is full, and nothing was sent. Ctrl+N starts afresh.")

    async def _stream(self, reply: Message) -> None:
        reply.model = self.model
        self.meter.start()
        updates = self.backend.reply(self.chat, self.chosen, self.wants_scores)
        async with contextlib.aclosing(updates):
            async for update in updates:
                self._stop_if_deleted()
                self.meter.add(update)
                self.autosave.soon()
                match update:
                    case Text():
                        reply.content += update.text
                    case Reasoning():
                        reply.reasoning += update.text
                    case Scores():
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
