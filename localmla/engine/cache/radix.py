"""The prefix cache: a radix tree with a computed page in each node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.engine.cache.pool import Pool

_EVICTED_AT_A_TIME = 4  # the tree shrinks to its limit, but one short request does not empty it


@dataclass(eq=False)
class Node:
    """A node whose page is not full has no children."""

    page: int
    keys: tuple[int, ...]  # the cache key of each token in the page
    parent: "Node | None"
    children: dict[tuple[int, ...], "Node"] = field(default_factory=dict)
    users: int = 0

    @property
    def is_cached(self) -> bool:
        """False once the node is evicted, after which its page may hold anything."""
        return self.parent is not None and self.parent.children.get(self.keys) is self


class RadixTree:
    """A node that no sequence holds is idle, and idle nodes are evicted oldest first.

    A sequence holds a whole path from the root, and releases it from the leaf up. So the node that
    has been idle longest is always a leaf.
    """

    def __init__(self, pages: Pool, most_idle: int, on_evict: Callable[[Node], None]) -> None:
        self.root = Node(-1, (), None)
        self._pages, self._most_idle, self._on_evict = pages, most_idle, on_evict
        self._idle: dict[Node, None] = {}  # oldest first

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available_pages(self) -> int:
        return self._pages.free + len(self._idle)

    def take_page(self) -> int:
        """Evicts an idle node if no page is free, and several while too many are idle."""
        excess = min(len(self._idle) - self._most_idle, _EVICTED_AT_A_TIME)
        for _ in range(max(excess, 0 if self._pages.free else 1)):
            self._evict(next(iter(self._idle)))
        return self._pages.take()

    def match(self, keys: Sequence[int]) -> tuple[list[Node], int]:
        """The path that holds the longest prefix of the keys, and that prefix's length.

        The prefix may end in the middle of the path's last node.
        """
        path: list[Node] = []
        node = self.root
        for start in range(0, len(keys), PAGE_TOKENS):
            wanted = tuple(keys[start : start + PAGE_TOKENS])
            if len(wanted) < PAGE_TOKENS or wanted not in node.children:
                shared = {c: _common_prefix(c.keys, wanted) for c in node.children.values()}
                best = max(shared, key=shared.__getitem__, default=None)
                if best and shared[best]:
                    return [*path, best], start + shared[best]
                return path, start
            path.append(node := node.children[wanted])
        return path, len(keys)

    def insert(self, parent: Node, keys: tuple[int, ...], page: int) -> Node:
        """Returns the node that holds these keys from now on, which may have been there before."""
        if node := self._child_starting_with(parent, keys):
            if not node.users and len(keys) == PAGE_TOKENS:  # keep one copy, not two
                self._pages.release(node.page)
                node.page = self._pages.share(page)
            return node
        for child in list(parent.children.values()):
            if not child.users and child.keys == keys[: len(child.keys)]:
                self._evict(child)  # the new page holds all that it does
        node = parent.children[keys] = Node(self._pages.share(page), keys, parent)
        return node

    def hold(self, node: Node) -> None:
        node.users += 1
        self._idle.pop(node, None)

    def release(self, node: Node) -> None:
        node.users -= 1
        if not node.users:
            self._idle[node] = None

    def _child_starting_with(self, parent: Node, keys: tuple[int, ...]) -> Node | None:
        if len(keys) == PAGE_TOKENS:
            return parent.children.get(keys)
        return next((c for c in parent.children.values() if c.keys[: len(keys)] == keys), None)

    def _evict(self, node: Node) -> None:
        assert node.parent and not node.children
        del self._idle[node], node.parent.children[node.keys]
        self._pages.release(node.page)
        self._on_evict(node)


def _common_prefix(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((count for count, (x, y) in pairs if x != y), min(len(a), len(b)))
