"""Where shards are cut, and in which order their pieces are needed. Nothing here does any I/O."""

import bisect
import collections
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from localmla.checkpoint.shards import Span
from localmla.quant.job import Batch, main_span
from localmla.store.pieces import cut
from localmla.store.window import Use

NEAR_BYTES = 500 * 10**6  # scales that are no farther from their weights arrive along with them


class Pieces:
    """Shards, cut so that scales which lie far from their weights are pieces of their own.

    safetensors sorts a file by type, so the two may be a whole shard apart.
    """

    def __init__(self, sizes: Mapping[str, int], tensors: Mapping[str, Span]) -> None:
        edges: dict[str, set[int]] = collections.defaultdict(set)
        for span in _strays(sizes, tensors):
            edges[span.file] ^= {span.start, span.stop}  # the edge between two strays cancels out
        self.by_file = {file: cut(file, sizes[file], edges[file]) for file in sorted(sizes)}

    def covering(self, span: Span) -> list[Span]:
        """None for a file that is not among the shards."""
        pieces = self.by_file.get(span.file, []) if span.nbytes else []
        first = bisect.bisect_right(pieces, span.start, key=lambda piece: piece.stop)
        return pieces[first : bisect.bisect_left(pieces, span.stop, key=lambda piece: piece.start)]

    def uses(self, batches: Sequence[Batch], unhashed: Iterable[Span]) -> list[Use]:
        """Pieces are hashed in order, each batch's as far as its weights reach."""
        uses, queue = [], collections.deque(sorted(unhashed))
        for number, batch in enumerate(batches):
            needed = self._all_covering(span for spans in batch for span in spans)
            reach = max(self._all_covering(map(main_span, batch)), default=Span(""))
            due = []
            while queue and queue[0] <= reach:
                due.append(queue.popleft())
            uses += [Use(piece, False, number) for piece in sorted(needed.difference(due))]
            uses += [Use(piece, True, number if piece in needed else None) for piece in due]
        return uses + [Use(piece, True, None) for piece in queue]

    def _all_covering(self, spans: Iterable[Span]) -> set[Span]:
        return {piece for span in spans for piece in self.covering(span)}


def _strays(sizes: Mapping[str, int], tensors: Mapping[str, Span]) -> Collection[Span]:
    file_start, total = {}, 0
    for file in sorted(sizes):
        file_start[file], total = total, total + sizes[file]
    spans = {name: span for name, span in tensors.items() if span.file in sizes and span.nbytes}
    by_size = sorted(spans, key=lambda name: spans[name].nbytes)
    weight_of = {_module_of(name): spans[name] for name in by_size}

    def distance(a: Span, b: Span) -> int:
        return abs(file_start[a.file] + a.start - file_start[b.file] - b.start)

    return [s for name, s in spans.items() if distance(s, weight_of[_module_of(name)]) > NEAR_BYTES]


def _module_of(tensor: str) -> str:
    """What `NAME.weight`, `NAME.scales` and `NAME.weight.absmax` have in common."""
    return re.sub(r"\.weight\..*|\.[^.]*$", "", tensor)
