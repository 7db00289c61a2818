"""First tokens for calibration to spare, since a text's attention sink forms on them.

Many models blow up the residual of a text's first token, and all later tokens attend to it. With no
BOS, that token can be any. Nearly all reach the same size, but a few stop on the way, where a small
error decides how the rest of the text is read. Each gets a passage of its own.
"""

import itertools
import string
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from localmla.chat.encoder import Encoder
from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.inventory import Entry
from localmla.checkpoint.reader import WeightSource
from localmla.quant.backends import Backend
from localmla.quant.passages import Passage, encode
from localmla.quant.walk import LayerVisit, Walk
from localmla.reporting import Reporter

_SINK_GROWTH = 20  # of the median residual over the first layer's, once there is a sink
_FRAGILE = 0.5  # of that median
_COLUMNS_AN_OPENING = 16  # GPTQ pays for each with the precision of all other inputs
_SHARE = 1 / 512  # of the text, for each
_FIRST_TOKENS_SHARE = 1 / 8
_CAPITALS = "".join(map(chr, (*range(0x410, 0x430), *range(0x391, 0x3A2), *range(0x3A3, 0x3AA))))
_FIRST_CHARACTERS = string.ascii_uppercase + _CAPITALS + string.digits + "\"'#([{<*-/"


def weight_of_opening(tokens: int) -> float:
    """As how many tokens one counts, in a text of so many."""
    return max(1, _SHARE * tokens)


def mixer_factors(walk: Walk) -> Tensor:
    """`[tokens, 1]`: the square root of how much each counts in a mixer's inputs.

    Every later token reads a sink's key and value. So first tokens make up a fixed share of the
    text, of which the passages of one token take theirs first.
    """
    tokens, openings = len(walk.residual), walk.openings
    firsts = list(itertools.accumulate(map(len, walk.passages[:-1]), initial=0))[openings:]
    left = tokens * (_FIRST_TOKENS_SHARE - openings * _SHARE)
    factors = torch.ones(tokens, 1, device=walk.residual.device)
    factors[:openings] = weight_of_opening(tokens) ** 0.5
    factors[firsts] = max(1, left / max(1, len(firsts))) ** 0.5
    return factors


def listen_to_mixer(
    visit: LayerVisit, entries: Sequence[Entry], add: Callable[[Entry, Tensor], None]
) -> None:
    """Runs it. For each chunk, `add` gets what each entry multiplies, times `mixer_factors`."""
    names = {entry: name for name, entry in visit.inventory.mixer(visit.number).items()}
    factors, chunks = mixer_factors(visit.walk), iter(visit.walk.chunks)

    def listen(inputs: dict[str, Tensor]) -> None:
        own = factors[next(chunks).rows]
        for entry in entries:
            if len(x := inputs[names[entry]]):
                add(entry, x * own)

    visit.run_mixer(listen if entries else None)


def likely_openings(encoder: Encoder, architecture: Architecture) -> list[Passage]:
    """For a source that cannot be run ahead: Latin, Cyrillic and Greek capitals, and the like."""
    if encoder.lead:
        return []
    firsts = (encode(each, encoder, architecture)[:1] for each in _FIRST_CHARACTERS)
    tokens = dict.fromkeys(token for first in firsts for token in first)
    return [[token] for token in tokens][: architecture.hidden // _COLUMNS_AN_OPENING]


def fragile_openings(
    source: WeightSource, encoder: Encoder, most_tokens: int, backend: Backend, reporter: Reporter
) -> list[Passage]:
    """Passages of one token. A vocabulary's first tokens are its commonest, so they come first."""
    architecture = source.architecture
    visits = list(architecture.visits)[: len(architecture.visits) // 3]
    if encoder.lead or len(visits) < 2:
        return []
    tokens = range(min(most_tokens, architecture.vocabulary))
    walk, medians = Walk(source, [[token] for token in tokens], backend), []
    with reporter.task("Trying first tokens", len(visits)) as advance:
        for done, number in enumerate(visits):
            walk.run_layer(number)
            sizes = walk.residual.norm(dim=1)
            medians.append(sizes.median())
            if medians[-1] > _SINK_GROWTH * medians[0]:
                advance(len(visits) - done)
                fragile = (sizes < _FRAGILE * medians[-1]).nonzero().tolist()
                return list(fragile[: architecture.hidden // _COLUMNS_AN_OPENING])
            advance(1)
    return []
