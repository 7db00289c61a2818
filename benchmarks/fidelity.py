"""Whether a grammar changes a reply that was right without it. It fails if one does.

python -m benchmarks.fidelity [MODEL] [--threads N] [--verbose]

Each prompt is answered greedily twice, from the same tokens: freely, and under its grammar. The two
are comparable if the free reply is finished and valid, with required properties in order.
"""

import argparse
from collections import Counter

from localmla.reporting import Reporter
from localmla.store.install import locate
from tests.support import fidelity_cases
from tests.support.fidelity import Model, is_valid


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="granite-moe-1b")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--verbose", action="store_true", help="show each reply")
    arguments = parser.parse_args()
    model = Model(locate(arguments.model, Reporter(), lambda cost: None), arguments.threads)
    changed = 0
    for kind, requests in (("JSON", fidelity_cases.answers()), ("Calls", fidelity_cases.calls())):
        counts: Counter[str] = Counter()
        for request in requests:
            free, held = model.reply(request, free=True), model.reply(request)
            is_comparable, is_same = is_valid(request, free), free.tokens == held.tokens
            counts.update(prompts=1, comparable=is_comparable, same=is_comparable and is_same)
            counts.update({"valid under the grammar": is_valid(request, held)})
            if arguments.verbose or (is_comparable and not is_same):
                print(f"{request.messages[-1].content} (comparable: {is_comparable})", flush=True)
                for reply in [free] if is_same else [free, held]:
                    print(f"  {model.processor.encoder.tokenizer.decode(reply.tokens)!r}")
        print(f"{kind}: " + ", ".join(f"{count:d} {what}" for what, count in counts.items()))
        changed += counts["comparable"] - counts["same"]
    if changed:
        raise SystemExit(f"The grammar changed {changed} replies that were valid without it.")


if __name__ == "__main__":
    main()
