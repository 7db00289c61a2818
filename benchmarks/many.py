"""Times `chat_many` against a loop of `chat`, on 50 different prompts.

python -m benchmarks.many [MODEL] [--tokens 64] [--rounds 3] [--batch 16]
"""

import argparse
import itertools
import statistics
import time

import localmla

SUBJECTS = (
    *("volcanoes", "the printing press", "honey bees", "compound interest", "the Roman Empire"),
    *("vaccines", "black holes", "sourdough bread", "jazz", "solar panels"),
)
FORMS = (
    "Explain {} to a child.",
    "List five facts about {}.",
    "Write a short poem about {}.",
    "What do people often get wrong about {}?",
    "Draft an email that invites a colleague to a talk on {}.",
)
CONVERSATIONS = [
    [{"role": "user", "content": form.format(subject)}]
    for subject, form in itertools.product(SUBJECTS, FORMS)
]


def timed(arguments: argparse.Namespace, is_batched: bool) -> tuple[float, int]:
    """Seconds and tokens. Each way loads the model anew, so that neither finds a cached prompt."""
    settings = {"max_tokens": arguments.tokens, "temperature": 0}
    batch = {"batch": arguments.batch} if arguments.batch else {}
    with localmla.load(arguments.model, context=8192, **batch) as model:
        model.chat([{"role": "user", "content": "Hello"}], max_tokens=8).reply()
        start_s = time.perf_counter()
        if is_batched:
            replies = model.chat_many(CONVERSATIONS, **settings)
        else:
            replies = [model.chat(messages, **settings).reply() for messages in CONVERSATIONS]
        elapsed_s = time.perf_counter() - start_s
    assert all(reply.text and not reply.error for reply in replies)
    return elapsed_s, sum(reply.completion_tokens for reply in replies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="granite-moe-1b")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch", type=int)
    arguments = parser.parse_args()
    ratios = []
    for _ in range(arguments.rounds):
        (loop_s, loop_tokens), (many_s, many_tokens) = (timed(arguments, b) for b in (False, True))
        ratios.append(many_tokens / many_s / (loop_tokens / loop_s))
        print(
            f"A loop: {loop_tokens} tokens in {loop_s:.1f} s. "
            f"chat_many: {many_tokens} in {many_s:.1f} s. Ratio of speeds: {ratios[-1]:.2f}"
        )
    print(f"Median {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
