"""Who holds each page of the KV cache, and a radix tree of those whose tokens may come again."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from localmla.checkpoint.cache_specs import PAGE_TOKENS

_EVICTED_AT_A_TIME = 4  # so that the cache shrinks, but not for one short request


@dataclass(eq=False)
class Node:
    """A page that has been computed. One that is not full has no children."""

    page: int
    tokens: tuple[int, ...]
    parent: "Node | None"
    children: dict[tuple[int, ...], "Node"] = field(default_factory=dict)
    users: int = 0

    @property
    def is_cached(self) -> bool:
        """Until it is evicted, after which its page may hold anything."""
        return self.parent is not None and self.parent.children.get(self.tokens) is self


class Pages:
    """A page is free, a sequence's own, or in the tree, where it is idle if nobody holds it.

    Whoever holds a node holds its ancestors, and lets go from the leaf up. So the node that has
    been idle longest is always a leaf.
    """

    def __init__(self, count: int, most_idle: int) -> None:
        self._most_idle = most_idle
        self.root = Node(-1, (), None)
        self._taken = bytearray(count)
        self._idle: dict[Node, None] = {}  # oldest first
        self.free = count

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def extent(self) -> int:
        """One more than the last page that is not free."""
        return self._taken.rfind(1) + 1

    def take(self) -> int:
        """There must be a free or an idle one. The lowest comes first."""
        for _ in range(max(not self.free, min(self.idle - self._most_idle, _EVICTED_AT_A_TIME))):
            self._evict(next(iter(self._idle)))
        page = self._taken.index(0)
        self._taken[page], self.free = 1, self.free - 1
        return page

    def give_back(self, page: int) -> None:
        self._taken[page], self.free = 0, self.free + 1

    def match(self, tokens: Sequence[int]) -> tuple[list[Node], int]:
        """The nodes that hold most of their start, and how many tokens that is.

        The last node may go on otherwise.
        """
        path: list[Node] = []
        node = self.root
        for start in range(0, len(tokens), PAGE_TOKENS):
            own = tuple(tokens[start : start + PAGE_TOKENS])
            if len(own) < PAGE_TOKENS or own not in node.children:
                near = {c: _common(c.tokens, own) for c in node.children.values()}
                best = max(near, key=near.__getitem__, default=None)
                return ([*path, best], start + near[best]) if best and near[best] else (path, start)
            path.append(node := node.children[own])
        return path, len(tokens)

    def hold(self, node: Node) -> None:
        node.users += 1
        self._idle.pop(node, None)

    def release(self, node: Node) -> None:
        node.users -= 1
        if not node.users:
            self._idle[node] = None

    def find(self, parent: Node, tokens: tuple[int, ...]) -> Node | None:
        """A child that starts with these."""
        if len(tokens) == PAGE_TOKENS:
            return parent.children.get(tokens)
        return next(
            (c for c in parent.children.values() if c.tokens[: len(tokens)] == tokens), None
        )

    def add(self, parent: Node, tokens: tuple[int, ...], page: int) -> Node:
        """A sequence's own page joins the tree, in place of any that hold only its start."""
        for child in list(parent.children.values()):
            if not child.users and child.tokens == tokens[: len(child.tokens)]:
                self._evict(child)
        node = parent.children[tokens] = Node(page, tokens, parent)
        return node

    def _evict(self, node: Node) -> None:
        assert node.parent and not node.children
        del self._idle[node], node.parent.children[node.tokens]
        self.give_back(node.page)


def _common(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    """The length of the start that they share."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((count for count, (x, y) in pairs if x != y), min(len(a), len(b)))
