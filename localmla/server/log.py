"""What the log says of a request's work: counts and speeds, and never any text."""

import time
from collections.abc import Sequence

from localmla.chat.updates import Done, Progress
from localmla.reporting import Reporter
from localmla.retrieval.request import Retrieved

PROGRESS_S = 5.0  # between two lines about one prompt


class PrefillLog:
    def __init__(self, model: str, reporter: Reporter) -> None:
        self._model, self._reporter = model, reporter
        self._start_s = self._told_s = time.perf_counter()

    def note(self, progress: Progress) -> None:
        now_s, done, total = time.perf_counter(), progress.done, progress.total
        if done < total and now_s - self._told_s >= PROGRESS_S:
            self._told_s = now_s
            speed = _speed(done - progress.cached, now_s - self._start_s)
            self._reporter.notice(f"{self._model} has read {done} of {total} prompt tokens{speed}.")


def summary_of_replies(model: str, ends: Sequence[Done]) -> str:
    """The replies of one request run side by side, so their speeds add up."""
    if not ends:
        return ""
    prompt = sum(done.prompt_tokens for done in ends)
    cached = sum(done.cached_tokens for done in ends)
    written = sum(done.completion_tokens for done in ends)
    prefill_s, decode_s = max(done.prefill_s for done in ends), max(done.decode_s for done in ends)
    read = f"{prompt} prompt tokens ({cached} cached){_speed(prompt - cached, prefill_s)}"
    return f"{model}: {read}, {written} written{_speed(written, decode_s)}."


def summary_of_retrieval(model: str, result: Retrieved, elapsed_s: float) -> str:
    texts, tokens = len(result.vectors or result.scores), result.tokens
    cut = f" Texts cut short: {len(result.truncated)}." if result.truncated else ""
    counted = f"{texts} text{'' if texts == 1 else 's'}"
    return f"{model}: {counted}, {tokens} tokens{_speed(tokens, elapsed_s)}.{cut}"


def _speed(tokens: int, elapsed_s: float) -> str:
    return f" at {tokens / elapsed_s:.1f}/s" if tokens and elapsed_s else ""
