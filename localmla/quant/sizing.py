"""The recipe with the least expected KL divergence in some number of bytes. It needs no torch.

A result is mostly laid out before its source has arrived. What a bit is worth in each part of it is
then taken from Granite. `probing.py` measures that for a source which is at hand.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.inventory import Entry, Inventory
from localmla.errors import InputError
from localmla.formats.format import Format
from localmla.quant import sensitivity
from localmla.quant.recipe import FITTED, Recipe, Rule, bulk_mlps, bulk_role, short_name
from localmla.quant.sensitivity import USUAL, Sensitivities
from localmla.sizes import KIB, ceil_div, show_file_size

_LADDER = ("int2", "int3", "int4", "int8")
# Room for what a folder has beside weights: its tokenizer, its headers and index, and the rest.
_BYTES_A_TOKEN, _BYTES_AN_ENTRY, _OTHER_BYTES = 150, 700, 64 * KIB


class _Option(NamedTuple):
    rule: Rule
    nbytes: int
    kl: float


class Sizer:
    def __init__(
        self,
        architecture: Architecture,
        mtp_layers: int = 0,
        original_of: Callable[[Entry], Format] = lambda _: Format("bfloat16"),
    ) -> None:
        self._architecture, self._original_of = architecture, original_of
        self._inventory = inventory = Inventory(architecture)
        count = len(architecture.layers)
        extra = (entry for n in range(mtp_layers) for entry in inventory.layer(count + n))
        self._entries = [*inventory, *extra]
        self._spare = architecture.vocabulary * _BYTES_A_TOKEN + _OTHER_BYTES
        self._spare += len(self._entries) * _BYTES_AN_ENTRY

    def folder_bytes(self, recipe: Recipe) -> int:
        """A little more than it will take."""
        return self._spare + self._bytes(recipe, self._entries)

    @property
    def table_bytes(self) -> int:
        """Of an n-gram table, which takes disk but no memory."""
        return self._bytes(Recipe(), [entry for entry in self._entries if entry.role == "table"])

    def recipe(self, size_bytes: int, sensitivities: Sensitivities = USUAL) -> Recipe:
        """Its scheme serves what no rule covers, such as an MTP layer's experts."""
        fitting = (each for each in FITTED if self.folder_bytes(Recipe(each)) <= size_bytes)
        scheme = next(fitting, FITTED[-1])
        *mlps, attention, head = parts = list(self._parts(scheme, sensitivities))
        smallest = [options[0] for options in parts]
        least = self.folder_bytes(Recipe(scheme, rules=_merged(smallest)))
        if size_bytes < least:
            raise InputError(
                f"This model does not go into {show_file_size(size_bytes)}. The smallest size for "
                f"it is {size_name(least, up=True).upper()}."
            )
        room = size_bytes - least + sum(option.nbytes for option in smallest)
        # These two are large, and smaller steps would leave them no room. So each way is tried.
        ways = (
            [*_filled(mlps, room - first.nbytes - second.nbytes), first, second]
            for first, second in itertools.product(attention, head)
        )
        chosen = min(
            (way for way in ways if sum(option.nbytes for option in way) <= room),
            key=lambda way: sum(option.kl for option in way),
        )
        return Recipe(scheme, rules=_merged(chosen), title=size_name(size_bytes))

    def outlook(self, recipe: Recipe) -> str:
        """What a recipe can be expected to cost in quality, in words."""
        architecture, role = self._architecture, bulk_role(self._architecture)
        bulk = [entry for entry in self._inventory if entry.role == role]
        bits = 8 * self._bytes(recipe, bulk) / sum(math.prod(entry.shape) for entry in bulk)
        what = "experts" if architecture.moe_layers else "MLPs"
        is_smaller = self.folder_bytes(recipe) < self.folder_bytes(Recipe())
        return f"Its {what} get {bits:.1f} bits a weight. {sensitivity.outlook(bits, is_smaller)}"

    def _bytes(self, recipe: Recipe, entries: list[Entry]) -> int:
        """A layer's experts are many and alike, so one of them stands for the others."""
        total, known = 0, {}
        for entry in entries:
            original = self._original_of(entry)
            key: object = entry
            if entry.role == "expert":
                key = self._inventory.layer_of(entry), short_name(entry), original
            if key not in known:
                format = recipe.format(self._architecture, entry, original)
                known[key] = format.stored_bytes(*entry.shape)
            total += known[key]
        return total

    def _parts(self, scheme: str, sensitivities: Sensitivities) -> Iterator[list[_Option]]:
        """For each set of matrices that gets one format, its options from small to large."""

        def option(rule: Rule, other: str, entries: list[Entry], kl: float) -> _Option:
            rule = replace(rule, scheme=other)
            return _Option(rule, self._bytes(Recipe(scheme, rules=(rule,)), entries), kl)

        for part in mlp_parts(self._architecture):
            kl = part.share * getattr(sensitivities, part.side)[part.band]
            yield [option(part.rule, s, part.entries, kl * sensitivity.ERRORS[s]) for s in _LADDER]
        for name, rule in other_parts(self._architecture).items():
            entries = [entry for entry in self._entries if rule.covers(self._architecture, entry)]
            kl = getattr(sensitivities, name)
            yield [option(rule, "int4", entries, kl), option(rule, "int8", entries, 0.0)]


class MlpPart(NamedTuple):
    """A layer's gate and up matrices, or its down matrices."""

    side: str  # a field of `Sensitivities`
    band: int
    rule: Rule  # that gives them int4
    entries: list[Entry]
    share: float  # of the weights of all such parts


def mlp_parts(architecture: Architecture) -> Iterator[MlpPart]:
    role, count = bulk_role(architecture), len(architecture.layers)
    weights = sum(math.prod(entry.shape) for entry in Inventory(architecture) if entry.role == role)
    for layer in range(count):
        mlps = bulk_mlps(architecture, layer)
        gate_up = [entry for mlp in mlps for entry in mlp.gate_up]
        for side, entries in (("gate_up", gate_up), ("down", [mlp.down for mlp in mlps])):
            if entries:
                names = tuple(dict.fromkeys(map(short_name, entries)))
                rule = Rule("int4", None, (role,), (layer,), names)
                share = sum(math.prod(entry.shape) for entry in entries) / weights
                yield MlpPart(side, sensitivity.band_of(layer, count), rule, entries, share)


def other_parts(architecture: Architecture) -> dict[str, Rule]:
    """By their fields of `Sensitivities`, the rules that give them int4."""
    present = {entry.role for entry in Inventory(architecture)} - {bulk_role(architecture)}
    roles = tuple(role for role in ("attention", "mlp") if role in present)
    return {"attention": Rule("int4", roles=roles), "head": Rule("int4", roles=("head",))}


def size_name(nbytes: int, up: bool = False) -> str:
    """In at most three digits, as `--size` reads it."""
    step = 10 ** max(3, len(str(nbytes)) - 3)
    nbytes = (ceil_div(nbytes, step) if up else nbytes // step) * step
    unit, name = (10**9, "gb") if nbytes >= 10**9 else (10**6, "mb")
    return f"{nbytes / unit:g}{name}"


def _filled(parts: list[list[_Option]], room: int) -> list[_Option]:
    """From each part's smallest option on, bytes go where they save the most KL."""
    chosen = [options[0] for options in parts]
    room -= sum(option.nbytes for option in chosen)
    while steps := [
        ((now.kl - option.kl) / max(1, option.nbytes - now.nbytes), place, option)
        for place, (now, options) in enumerate(zip(chosen, parts, strict=True))
        for option in options
        if option.kl < now.kl and option.nbytes - now.nbytes <= room
    ]:
        _, place, option = max(steps, key=lambda step: step[0])
        room -= option.nbytes - chosen[place].nbytes
        chosen[place] = option
    return chosen


def _merged(options: list[_Option]) -> tuple[Rule, ...]:
    """Rules that differ only in their layers become one."""
    layers: dict[Rule, list[int]] = collections.defaultdict(list)
    for rule, _, _ in options:
        layers[Rule(rule.scheme, None, rule.roles, (), rule.tensors)] += rule.layers
    return tuple(Rule(r.scheme, None, r.roles, tuple(n), r.tensors) for r, n in layers.items())
