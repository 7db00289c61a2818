"""The child's main thread: it steps the engine, and leaves slow preparation to other threads."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

import psutil
import torch

from localmla.chat.generation import Generation, merged
from localmla.chat.processor import ChatProcessor
from localmla.chat.updates import Done, Update
from localmla.engine.engine import Engine
from localmla.errors import LocalmlaError
from localmla.platform.heap import trim_heap
from localmla.worker import wire
from localmla.worker.link import Link

_BATCH_S = 0.01  # between sends: too short to see, and a GPU's tokens then go several at a time
_PREPARERS = 4  # so that a short request need not wait for a large grammar
_LONG = 2**18  # characters; longer requests are prepared one at a time, to bound their memory
_Slow = wire.Submit | wire.Tokenize | wire.CountTokens | wire.Detokenize | wire.Describe
_Prepared = Generation | wire.Tokens | wire.TokenCount | wire.Detokenized | wire.Defaults


class Loop:
    def __init__(
        self,
        processor: ChatProcessor,
        engine: Engine,
        link: Link,
        inbox: SimpleQueue[tuple[int, object]],
    ) -> None:
        self._processor, self._engine, self._link, self._inbox = processor, engine, link, inbox
        self._preparers = ThreadPoolExecutor(_PREPARERS)
        self._long_preparer = ThreadPoolExecutor(1)
        self._preparing: dict[int, Future[_Prepared]] = {}
        self._retunes: dict[int, wire.Retune] = {}  # for requests still being prepared
        self._generations: dict[int, Generation] = {}
        self._unsent: dict[int, list[Update]] = {}
        self._sent_s = 0.0
        self._should_trim = False  # whether a long request has left freed memory in the heap

    def run(self) -> None:
        while True:
            while not (self._has_work() and self._inbox.empty()):
                if self._should_trim and not self._preparing and self._inbox.empty():
                    self._should_trim = False
                    trim_heap()
                number, message = self._inbox.get()  # where an idle worker sleeps
                if isinstance(message, wire.Stop):
                    return
                try:
                    self._handle(number, message)
                except Exception as error:
                    self._fail(number, error)
            self._step()

    def _has_work(self) -> bool:
        return bool(self._generations) or self._engine.has_transfers

    def _handle(self, number: int, message: object) -> None:
        if isinstance(message, _Slow):
            self._start_preparing(number, message)
        elif isinstance(message, wire.Measure):
            self._link.send([(number, self._figures())])
        elif isinstance(message, wire.Retune):
            if number in self._generations:
                self._generations[number].retune(self._engine, *message)
            elif number in self._preparing:
                self._retunes[number] = message
        elif isinstance(message, wire.Cancel):
            self._drop(number)
        elif prepared := self._preparing.pop(number, None):
            self._begin(number, prepared.result())

    def _start_preparing(self, number: int, command: _Slow) -> None:
        if isinstance(command, wire.Detokenize):
            is_long = len(command.tokens) > _LONG
        else:
            is_long = not isinstance(command, wire.Describe) and command.request.characters > _LONG
        self._should_trim |= is_long
        preparers = self._long_preparer if is_long else self._preparers
        self._preparing[number] = future = preparers.submit(self._prepare, command)
        future.add_done_callback(lambda _: self._inbox.put((number, future)))

    def _prepare(self, command: _Slow) -> _Prepared:
        if isinstance(command, wire.Tokenize):
            return wire.Tokens(self._processor.tokenize(command.request, command.bos))
        if isinstance(command, wire.CountTokens):
            return wire.TokenCount(len(self._processor.tokenize(command.request)))
        if isinstance(command, wire.Detokenize):
            return wire.Detokenized(self._processor.detokenize(command.tokens))
        if isinstance(command, wire.Describe):
            processor = self._processor
            return wire.Defaults(
                processor.default_sampling, processor.has_thinking_switch, processor.has_effort_dial
            )
        return self._processor.prepare_for(self._engine, command.request)

    def _begin(self, number: int, prepared: _Prepared) -> None:
        if not isinstance(prepared, Generation):
            self._link.send([(number, prepared)])
        else:
            self._link.send([(number, update) for update in prepared.begin(self._engine)])
            self._generations[number] = prepared
            if retune := self._retunes.pop(number, None):
                prepared.retune(self._engine, *retune)

    def _figures(self) -> wire.Figures:
        load, experts = self._engine.load(), self._engine.runner.expert_report()
        ram_bytes = psutil.Process().memory_info().rss
        return wire.Figures(load, experts, ram_bytes, torch.cuda.memory_reserved())

    def _step(self) -> None:
        try:
            self._engine.step()
        except LocalmlaError as error:  # the engine can go on; any other error ends the process
            for number, generation in list(self._generations.items()):
                if generation.sequence.ended:
                    self._fail(number, error)
        due = time.perf_counter() - self._sent_s >= _BATCH_S
        for number, generation in list(self._generations.items()):
            try:
                updates = generation.read(self._engine)
            except Exception as error:
                self._fail(number, error)
                continue
            if updates:
                self._unsent.setdefault(number, []).extend(updates)
                due |= len(generation.sequence.output) == 1  # a reply's start is waited for
                if isinstance(updates[-1], Done):
                    del self._generations[number]
                    due = True
        if due:
            self._flush()

    def _flush(self) -> None:
        if self._unsent:
            unsent, self._unsent, self._sent_s = self._unsent, {}, time.perf_counter()
            self._link.send(
                [(n, each) for n, updates in unsent.items() for each in merged(updates)]
            )

    def _fail(self, number: int, error: Exception) -> None:
        self._flush()
        self._drop(number)
        self._link.send([(number, wire.as_answer(error))])

    def _drop(self, number: int) -> None:
        self._unsent.pop(number, None)
        self._retunes.pop(number, None)
        if future := self._preparing.pop(number, None):
            future.cancel()
        if generation := self._generations.pop(number, None):
            self._engine.cancel(generation.sequence)
