"""One request on its way through the engine: the engine's events in, a front end's out."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from localmla.chat.ask import (
    Accepted,
    Arguments,
    Ask,
    Done,
    Progress,
    Reasoning,
    Score,
    Scores,
    Text,
    Update,
)
from localmla.chat.reply import Detokenizer, Outline, ReplyParser
from localmla.chat.tokenizer import Tokenizer
from localmla.engine.engine import Engine, summarize
from localmla.engine.events import Finished, Logprobs, PromptProgress, Token
from localmla.engine.job import Job
from localmla.engine.request import Request, Sampling
from localmla.errors import LocalmlaError


class Answer:
    job: Job

    def __init__(self, ask: Ask, request: Request, tokenizer: Tokenizer, outline: Outline) -> None:
        self._ask, self._request, self._tokenizer = ask, request, tokenizer
        self._detokenizer, self._parser = Detokenizer(tokenizer), ReplyParser(outline)
        self._tokens = self._reasoning_tokens = 0

    def begin(self, engine: Engine) -> list[Update]:
        request, given, tokens = self._request, self._ask.prompt, self._request.prompt
        if given is not None and request.logprobs is not None:
            # Those who score texts count on the end token's logprob, which only a `Token` brings.
            request = replace(request, stop_tokens=frozenset())
        self.job = engine.submit(request)
        if given is None or not self._ask.echo:
            return [Accepted(len(tokens))]
        echo = given if isinstance(given, str) else self._tokenizer.decode(tokens)
        updates: list[Update] = [Accepted(len(tokens), echo)]
        first = self._score(tokens[0], None)
        is_ours = first.text in self._tokenizer.added and not echo.startswith(first.text)  # a BOS
        if self._request.scores_prompt and not is_ours:
            updates.append(Scores([first], of_prompt=True))
        return updates

    def retune(self, engine: Engine, sampling: Sampling, max_tokens: int | None) -> None:
        """A limit that is already past ends the reply after one more token."""
        job = self.job
        job.set_sampling(sampling)
        room = engine.plan.context - len(self._request.prompt)
        job.max_tokens = max(len(job.output) + 1, min(max_tokens or room, room))

    def read(self, engine: Engine) -> list[Update]:
        """What has happened since the last call. Nothing comes after `Done`."""
        updates: list[Update] = []
        while self.job.events:
            event = self.job.events.popleft()
            if isinstance(event, LocalmlaError):
                raise event
            if isinstance(event, PromptProgress):
                updates.append(Progress(event.done, event.total, self.job.cached_tokens or 0))
                if event.logprobs:
                    updates.append(Scores(list(map(self._scored, event.logprobs)), of_prompt=True))
            elif self._ask.max_tokens == 0:
                return [*updates, self._done(summarize(self.job, "length"), 0)]
            elif isinstance(event, Token):
                updates += self._take(event)
                if self._parser.stopped or event.token_id in self._request.stop_tokens:
                    engine.cancel(self.job)
                    return [*updates, self._done(summarize(self.job, "stop"), self._tokens)]
            elif isinstance(event, Finished):
                updates += self._parser.add("", last=True)
                updates.append(self._done(event, event.completion_tokens))
        return updates

    def _take(self, token: Token) -> Iterator[Update]:
        if token.logprobs:
            yield Scores([self._scored(token.logprobs)])
        was_reasoning = self._parser.in_reasoning
        if token.token_id in self._request.stop_tokens:
            yield from self._parser.add("", last=True)
        else:
            yield from self._parser.add(self._detokenizer.add(token.token_id))
        self._tokens += 1
        self._reasoning_tokens += was_reasoning or self._parser.in_reasoning

    def _done(self, finished: Finished, completion_tokens: int) -> Done:
        parser = self._parser
        # Not `stopped`: the parser also stops at the end of a lone call that the limit has cut.
        reason = "stop" if parser.stop else finished.finish_reason
        return Done(
            reason="tool_calls" if parser.calls and reason == "stop" else reason,
            stop=parser.stop,
            prompt_tokens=finished.prompt_tokens,
            cached_tokens=finished.cached_tokens,
            completion_tokens=completion_tokens,
            reasoning_tokens=self._reasoning_tokens,
            prefill_tps=finished.prefill_tps,
            decode_tps=finished.decode_tps,
            drafted_tokens=finished.drafted_tokens,
            accepted_tokens=finished.accepted_tokens,
        )

    def _scored(self, logprobs: Logprobs) -> Score:
        top = [self._score(*alternative) for alternative in logprobs.top]
        return self._score(logprobs.token_id, logprobs.logprob, top)

    def _score(self, token: int, logprob: float | None, top: Sequence[Score] = ()) -> Score:
        data = self._tokenizer.piece(token)
        return Score(token, data.decode(errors="replace"), data, logprob, top)


def merged(updates: Sequence[Update]) -> Iterator[Update]:
    """With each run of text of one kind as one piece."""
    for _, group in itertools.groupby(updates, type):
        run = list(group)
        texts = [each for each in run if isinstance(each, Text | Reasoning | Arguments)]
        yield from [replace(texts[0], text="".join(t.text for t in texts))] if texts else run
