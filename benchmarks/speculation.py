"""Times speculation.

python -m benchmarks.speculation replies [MODEL]    # real replies, with `auto` and with `off`
python -m benchmarks.speculation steps [SHAPE]      # a step that verifies drafts, on random weights
python -m benchmarks.speculation mtp                # acceptance, on a tiny model trained here
"""

import argparse
import contextlib
import itertools
import random
import statistics
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch

import localmla
from benchmarks.gpu import weights
from benchmarks.tasks import TASKS
from localmla.bench.measure import FULL_SAMPLING
from localmla.checkpoint.reader import Checkpoint
from localmla.engine.engine import Engine
from localmla.engine.options import Options
from localmla.engine.request import Request, Sampling
from localmla.engine.startup import start_engine
from localmla.reporting import Reporter
from tests.support.drafting import Oracle, drafting_with
from tests.support.mtp import Predicting, sentences

RUNS, TURN_TOKENS, STEPS, TRAINING_S = 5, 16, 24, 60
CHECKED = (1, 2, 4, 8)


def time_replies(name: str) -> None:
    print("| Task | Tokens | `off` | `auto` | Ratio | Drafts accepted | Same text |")
    for task, (prompt, limit) in TASKS.items():
        runs = [side_by_side(name, prompt, limit) for _ in range(RUNS)]
        off, auto = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
        ratios = sorted(own_tps / plain_tps for (plain_tps, _), (own_tps, _) in runs)
        texts = {"".join(event.text for event in events) for run in runs for _, events in run}
        last = runs[-1][1][1][-1]
        print(
            f"| {task} | {last.completion_tokens} | {off:.1f} | {auto:.1f} "
            f"| {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) "
            f"| {last.accepted_tokens} of {last.drafted_tokens} | {len(texts) == 1} |"
        )


def side_by_side(name: str, prompt: str, limit: int) -> list[tuple[float, list[localmla.Event]]]:
    """The speed and events of `off` and of `auto`. They take turns, as a machine's speed drifts."""
    messages = [{"role": "user", "content": prompt}]
    with contextlib.ExitStack() as stack:
        replies = []
        for mode in ("off", "auto"):
            model = stack.enter_context(localmla.load(name, speculate=mode, context=2048))
            events = model.chat(messages, max_tokens=limit, temperature=0)
            first = next(event for event in events if isinstance(event, localmla.Token))
            replies.append(SimpleNamespace(rest=events, seen=[first], spent_s=0.0))
        while not isinstance(replies[0].seen[-1], localmla.Finished):
            for reply in replies:
                start_s = time.perf_counter()
                reply.seen += itertools.islice(reply.rest, TURN_TOKENS)
                reply.spent_s += time.perf_counter() - start_s
    return [((own.seen[-1].completion_tokens - 1) / own.spent_s, own.seen) for own in replies]


def time_steps(shape: str) -> None:
    """Every draft is accepted. The tokens are random, so that they pick different experts."""
    source = weights(shape)
    print("| Experts in VRAM | Tokens checked | Step, in ms | Over a plain step |")
    for share in (None, 0.5) if torch.cuda.is_available() else (None,):
        options = Options(
            context=1024, experts_in_vram=share, speculate="lookup", keeps_history=False
        )
        with contextlib.closing(start_engine(source, options, Reporter())) as engine:
            runs = [[step_s(engine, checked) for checked in CHECKED] for _ in range(RUNS)]
        for number, checked in enumerate(CHECKED):
            time_s = statistics.median(run[number] for run in runs)
            ratio = statistics.median(run[number] / run[0] for run in runs)
            print(f"| {share or 'as fit'} | {checked} | {1000 * time_s:.2f} | {ratio:.2f} |")


def step_s(engine: Engine, checked: int) -> float:
    text = random.choices(range(30000), k=64 + checked * STEPS)
    engine = drafting_with(engine.runner, Oracle([text], 1.0, checked - 1))
    sequence = engine.submit(
        Request(text[:64], len(text) - 64, FULL_SAMPLING, forced_tokens=text[64:])
    )
    list(engine.events(sequence))
    assert sequence.accepted_tokens >= (checked - 1) * (STEPS - 3)
    ends_s = sorted(set(sequence.token_times_s))[4:-1]
    return (ends_s[-1] - ends_s[0]) / (len(ends_s) - 1)


def check_mtp() -> None:
    model, end_s = Predicting("v3"), time.monotonic() + TRAINING_S
    model.learn(until=lambda _: time.monotonic() > end_s)
    with tempfile.TemporaryDirectory() as folder:
        source = Checkpoint(model.write(Path(folder)))
        engine = start_engine(source, Options(context=256, speculate="mtp"), Reporter())
        ends = []
        for seed in range(40):
            request = Request(sentences(random.Random(seed), 8), 24, Sampling(1.0, seed=seed))
            ends.append(list(engine.events(engine.submit(request)))[-1])
    accepted, drafted, tokens = (
        sum(getattr(end, f"{kind}_tokens") for end in ends)
        for kind in ("accepted", "drafted", "completion")
    )
    print(f"{accepted} of {drafted} accepted; {tokens / (tokens - accepted):.2f} tokens a step")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["replies", "steps", "mtp"])
    parser.add_argument("model", nargs="?")
    arguments = parser.parse_args()
    if arguments.what == "replies":
        time_replies(arguments.model or "granite-moe-1b")
    elif arguments.what == "steps":
        time_steps(arguments.model or "v2-lite")
    else:
        check_mtp()
