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
from localmla.chat.reply import Detokenizer, ReplyParser
from localmla.chat.tokenizer import Tokenizer
from localmla.engine.engine import Engine, summarize
from localmla.engine.events import Finished, Logprobs, PromptProgress, Token
from localmla.engine.request import Request
from localmla.engine.scheduler import Job
from localmla.errors import LocalmlaError


class Answer:
    job: Job

    def __init__(
        self, ask: Ask, request: Request, tokenizer: Tokenizer, parser: ReplyParser
    ) -> None:
        self._ask, self._request, self._tokenizer, self._parser = ask, request, tokenizer, parser
        goes_on = ask.continues or ask.prompt is not None
        self._detokenizer = Detokenizer(tokenizer, request.prompt[-4:] if goes_on else ())
        self._tokens = self._reasoning_tokens = 0

    def begin(self, engine: Engine) -> list[Update]:
        self.job = engine.submit(self._request)
        given, tokens = self._ask.prompt, self._request.prompt
        if given is None or not self._ask.echo:
            return [Accepted(len(tokens))]
        echo = given if isinstance(given, str) else self._tokenizer.decode(tokens)
        updates: list[Update] = [Accepted(len(tokens), echo)]
        if self._request.scores_prompt:
            updates.append(Scores([self._score(tokens[0], None)], of_prompt=True))
        return updates

    def read(self, engine: Engine) -> list[Update]:
        """What has happened since the last call. Nothing comes after `Done`."""
        updates: list[Update] = []
        while self.job.events:
            event = self.job.events.popleft()
            if isinstance(event, LocalmlaError):
                raise event
            if isinstance(event, PromptProgress):
                updates.append(Progress(event.done, event.total))
                if event.logprobs:
                    updates.append(Scores(list(map(self._scored, event.logprobs)), of_prompt=True))
            elif self._ask.max_tokens == 0:
                return [*updates, self._done(summarize(self.job, "length"), 0)]
            elif isinstance(event, Token):
                updates += self._take(event)
                if self._parser.stopped:
                    engine.cancel(self.job)
                    return [*updates, self._done(summarize(self.job, "stop"), self._tokens)]
            elif isinstance(event, Finished):
                updates += self._parser.add(self._detokenizer.flush(), last=True)
                updates.append(self._done(event, event.completion_tokens))
        return updates

    def _take(self, token: Token) -> Iterator[Update]:
        if token.logprobs:
            yield Scores([self._scored(token.logprobs)])
        was_reasoning = self._parser.in_reasoning
        yield from self._parser.add(self._detokenizer.add(token.token_id))
        self._tokens += 1
        self._reasoning_tokens += was_reasoning or self._parser.in_reasoning

    def _done(self, finished: Finished, completion_tokens: int) -> Done:
        parser = self._parser
        reason = "stop" if parser.stopped else finished.finish_reason
        return Done(
            reason="tool_calls" if parser.calls and reason == "stop" else reason,
            stop=parser.stop,
            prompt_tokens=finished.prompt_tokens,
            cached_tokens=finished.cached_tokens,
            completion_tokens=completion_tokens,
            reasoning_tokens=self._reasoning_tokens,
            prefill_tps=finished.prefill_tps,
            decode_tps=finished.decode_tps,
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
