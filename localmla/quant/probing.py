"""Measures a model's own sensitivities, by rounding one part of it at a time to int4."""

from collections import defaultdict

from localmla.chat.encoder import Encoder
from localmla.checkpoint.reader import Checkpoint
from localmla.quant.backends import choose_device, explained_memory, torch_threads, walking_backend
from localmla.quant.built_in import built_in_passages
from localmla.quant.evaluation import divergences
from localmla.quant.recipe import Recipe, Rule
from localmla.quant.rounded import Rounded
from localmla.quant.sensitivity import BANDS, ERRORS, Sensitivities
from localmla.quant.sizing import mlp_parts, other_parts
from localmla.reporting import Reporter

# The parts are rounded without data. On Granite, calibration leaves about these shares of that KL.
_LEFT_IN_MLPS, _LEFT_IN_ATTENTION = 0.6, 0.3


def measure_sensitivities(
    checkpoint: Checkpoint, reporter: Reporter, threads: int | None = None
) -> Sensitivities:
    architecture = checkpoint.architecture
    rules: dict[tuple[str, int], list[Rule]] = defaultdict(list)  # by field and band
    shares: dict[tuple[str, int], float] = defaultdict(float)
    for part in mlp_parts(architecture):
        rules[part.side, part.band].append(part.rule)
        shares[part.side, part.band] += part.share
    rules |= {(name, 0): [rule] for name, rule in other_parts(architecture).items()}
    passages = built_in_passages(Encoder(checkpoint.tokenizer_folder), architecture)
    passages = passages[::4] + passages[1::4]  # half of the text, with some of its chats
    device, added = choose_device("auto", Reporter()), {}
    with (
        torch_threads(threads),
        explained_memory(),
        reporter.task("Measuring which parts need bits", len(rules)) as advance,
    ):
        backend = walking_backend(checkpoint, device, threads)
        recipes = (Recipe("none", rules=tuple(own)) for own in rules.values())
        models = (Rounded(checkpoint, recipe, device) for recipe in recipes)
        for key, kl in zip(rules, divergences(models, checkpoint, passages, backend), strict=True):
            added[key] = kl
            advance(1)
    in_int2 = {
        key: added[key] * _LEFT_IN_MLPS / ERRORS["int4"] / share for key, share in shares.items()
    }
    gate_up, down = (
        tuple(in_int2.get((side, band), 0.0) for band in range(BANDS))
        for side in ("gate_up", "down")
    )
    return Sensitivities(
        gate_up, down, added["attention", 0] * _LEFT_IN_ATTENTION, added["head", 0]
    )
