"""One reply on its way out of the engine: tokens in; text, reasoning, calls and its end out."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from localmla.chat.infill import LineLimits
from localmla.chat.loops import LoopDetector
from localmla.chat.reply import Detokenizer, Outline, ReplyParser
from localmla.chat.request import GenerationRequest
from localmla.chat.tokenizer import Tokenizer
from localmla.chat.updates import (
    Accepted,
    Arguments,
    Done,
    Progress,
    Reasoning,
    Score,
    Scores,
    Text,
    Update,
)
from localmla.engine.engine import Engine
from localmla.engine.events import Event, Finished, FinishReason, Logprobs, PromptProgress, Token
from localmla.engine.request import Request, Sampling
from localmla.engine.scheduler import sequence as scheduling
from localmla.errors import LocalmlaError, refusing_because


class Generation:
    """Its reader calls `begin`, and then reads after each step of the engine."""

    sequence: scheduling.Sequence  # from `begin` on

    def __init__(
        self,
        request: GenerationRequest,
        engine_request: Request,
        tokenizer: Tokenizer,
        outline: Outline,
        hidden_tokens: frozenset[int],
    ) -> None:
        self.engine_request = engine_request
        self._request, self._tokenizer, self._hidden_tokens = request, tokenizer, hidden_tokens
        self._detokenizer, self._parser = Detokenizer(tokenizer), ReplyParser(outline)
        self._loop_detector = LoopDetector(tokenizer.decode)
        limits = request.min_indent, request.time_limit_s
        self._lines = None if limits == (0, None) else LineLimits(*limits)
        self._has_limit = engine_request.max_tokens is not None
        self._tokens = self._reasoning_tokens = 0
        self._is_done = False

    def begin(self, engine: Engine) -> list[Update]:
        engine_request, raw_prompt = self.engine_request, self._request.prompt
        tokens = engine_request.prompt
        if raw_prompt is not None and engine_request.logprobs is not None:
            # Those who score texts count on the end token's logprob, which only a `Token` brings.
            engine_request = replace(engine_request, stop_tokens=frozenset())
        with refusing_because("a token id is out of range"):
            self.sequence = engine.submit(engine_request)
        if raw_prompt is None or not self._request.echo:
            return [Accepted(len(tokens))]
        echo = raw_prompt if isinstance(raw_prompt, str) else self._tokenizer.decode(tokens)
        updates: list[Update] = [Accepted(len(tokens), echo)]
        first = self._score(tokens[0], None)
        is_added_bos = first.text in self._tokenizer.added and not echo.startswith(first.text)
        if engine_request.scores_prompt and not is_added_bos:
            updates.append(Scores([first], of_prompt=True))
        return updates

    def retune(self, engine: Engine, sampling: Sampling, max_tokens: int | None) -> None:
        """A limit that is already past ends the reply after one more token."""
        sequence = self.sequence
        sequence.set_sampling(sampling)
        room = engine.plan.context - len(self.engine_request.prompt)
        sequence.max_tokens = max(len(sequence.output) + 1, min(max_tokens or room, room))
        self._has_limit = max_tokens is not None

    def read(self, engine: Engine) -> list[Update]:
        """What has happened since the last call. Nothing comes after `Done`."""
        return [update for _, updates in self.read_events(engine) for update in updates]

    def read_events(self, engine: Engine) -> Iterator[tuple[Event, list[Update]]]:
        """The same, with the engine's event that each run of updates came from."""
        while self.sequence.events and not self._is_done:
            if isinstance(event := self.sequence.events.popleft(), LocalmlaError):
                raise event
            yield event, list(self._process(event, engine))

    def _process(self, event: Event, engine: Engine) -> Iterator[Update]:
        if isinstance(event, PromptProgress):
            yield Progress(event.done, event.total, self.sequence.cached_tokens or 0)
            if event.logprobs:
                yield Scores(list(map(self._scored, event.logprobs)), of_prompt=True)
        elif self._request.max_tokens == 0:
            yield self._done(self._end_early(engine, "length"))
        elif isinstance(event, Token):
            yield from self._add_token(event)
            if self._parser.stopped or event.token_id in self.engine_request.stop_tokens:
                yield self._done(self._end_early(engine, "stop"))
            elif self._lines and self._lines.is_over:
                yield from self._parser.add("", last=True)
                yield self._done(self._end_early(engine, "length"))
            elif self._loop_detector.add(event.token_id) and not self._has_limit:
                yield from self._parser.add("", last=True)
                yield self._done(replace(self._end_early(engine, "length"), looped=True))
        elif isinstance(event, Finished):
            yield from self._parser.add("", last=True)
            yield self._done(event)

    def _add_token(self, token: Token) -> Iterator[Update]:
        if token.logprobs:
            yield Scores([self._scored(token.logprobs)])
        was_reasoning = self._parser.in_reasoning
        if token.token_id in self.engine_request.stop_tokens:
            yield from self._parser.add("", last=True)
        elif token.token_id not in self._hidden_tokens:
            text = self._detokenizer.add(token.token_id)
            yield from self._parser.add(self._lines.add(text) if self._lines else text)
        self._tokens += 1
        self._reasoning_tokens += was_reasoning or self._parser.in_reasoning

    def _end_early(self, engine: Engine, reason: FinishReason) -> Finished:
        """Tokens that the engine has sampled beyond this point do not count."""
        engine.cancel(self.sequence)
        return replace(self.sequence.summary(reason), completion_tokens=self._tokens)

    def _done(self, finished: Finished) -> Done:
        parser, violations = self._parser, []
        # Not `stopped`: the parser also stops at the end of a lone call that the limit has cut.
        if parser.stop:
            finished = replace(finished, finish_reason="stop", looped=False)
        elif finished.finish_reason == "stop":
            with refusing_because("the reply broke a rule of its schema"):
                violations = parser.check(self._request.must_call)
        self._is_done, reason = True, finished.finish_reason
        return Done(
            reason="tool_calls" if parser.calls and reason == "stop" else reason,
            stop=parser.stop,
            prompt_tokens=finished.prompt_tokens,
            cached_tokens=finished.cached_tokens,
            completion_tokens=finished.completion_tokens,
            reasoning_tokens=self._reasoning_tokens,
            prefill_tps=finished.prefill_tps,
            decode_tps=finished.decode_tps,
            drafted_tokens=finished.drafted_tokens,
            accepted_tokens=finished.accepted_tokens,
            looped=finished.looped,
            schema_violations=tuple(violations),
        )

    def _scored(self, logprobs: Logprobs) -> Score:
        top = [self._score(*alternative) for alternative in logprobs.top]
        return self._score(logprobs.token_id, logprobs.logprob, top)

    def _score(self, token: int, logprob: float | None, top: Sequence[Score] = ()) -> Score:
        data = self._tokenizer.piece(token)
        return Score(token, data.decode(errors="replace"), data, logprob, top)


def merged(updates: Sequence[Update]) -> Iterator[Update]:
    """Joins each run of text updates of one kind into one update."""
    for _, group in itertools.groupby(updates, type):
        run = list(group)
        texts = [each for each in run if isinstance(each, Text | Reasoning | Arguments)]
        yield from [replace(texts[0], text="".join(t.text for t in texts))] if texts else run
