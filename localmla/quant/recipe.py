"""Which format each tensor gets."""

import functools
import math
from dataclasses import asdict, dataclass
from typing import Any

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.inventory import Entry, Inventory, MlpEntries
from localmla.errors import InputError
from localmla.formats.format import FP8, GROUP_SIZES, INT2, INT3, NF4, W8A8, Format
from localmla.spelling import choose

DEFAULT_SCHEME = "int4"
FITTED = ("int4", "int3", "int2")  # the schemes, and elements, that calibration improves
SCHEMES = (*FITTED, "w8a8", "fp8", "nf4", "none")
RULE_SCHEMES = (*SCHEMES, "int8")
ROLES = ("embedding", "head", "attention", "mlp", "expert")
_DEFAULT_GROUPS = {"int4": 32, "int8": 64, "nf4": NF4.group}
_NARROW = (*FITTED, "nf4")
_ONE_FORMAT = {"w8a8": W8A8, "fp8": FP8, "int3": INT3, "int2": INT2}
_BFLOAT16 = Format("bfloat16")
_BITS_SAVED_BY_INT4 = 8.25 - 4.5  # a weight, with the scales of the default groups
# A few rows that set how fast a recurrent state is written and forgotten, so their error adds up.
_GATES = ("in_proj_a", "in_proj_b", "in_proj_ba", "b_proj", "f_a_proj", "f_b_proj", "g_a_proj")


@dataclass(frozen=True)
class Rule:
    """Gives a scheme to the matrices that meet all its conditions. An empty one is always met."""

    scheme: str
    group_size: int | None = None
    roles: tuple[str, ...] = ()
    layers: tuple[int, ...] = ()  # a negative one counts from the end
    tensors: tuple[str, ...] = ()  # the last parts of names, such as `o_proj`

    def covers(self, architecture: Architecture, entry: Entry) -> bool:
        tied = entry.role == "embedding" and architecture.tied_head
        if self.roles and entry.role not in self.roles and not (tied and "head" in self.roles):
            return False
        name = short_name(entry)
        if (self.tensors or name in _GATES) and name not in self.tensors:
            return False
        if not self.layers:
            return True
        layer = Inventory(architecture).layer_of(entry)
        if layer is None or layer >= len(architecture.layers):
            return False
        return layer in self.layers or layer - len(architecture.layers) in self.layers


@dataclass(frozen=True)
class Recipe:
    scheme: str | None = None  # None is int4, but keeps what a source has quantized already
    group_size: int | None = None
    rules: tuple[Rule, ...] = ()  # the last that covers a matrix wins
    title: str | None = None  # of the file that it came from

    @property
    def name(self) -> str:
        """What follows the colon in `model:int4-g64`."""
        if self.title:
            return self.title
        usual = self.group_size in (None, _DEFAULT_GROUPS["int4"])
        return (self.scheme or DEFAULT_SCHEME) + ("" if usual else f"-g{self.group_size}")

    @property
    def settings(self) -> dict[str, Any]:
        """As in a recipe file."""
        scheme = self.scheme or DEFAULT_SCHEME
        settings: dict[str, Any] = {"scheme": scheme}
        if scheme == "int4":
            settings["group_size"] = self.group_size or _DEFAULT_GROUPS[scheme]
        if self.rules:
            settings["rule"] = [
                {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(rule).items() if v}
                for rule in self.rules
            ]
        return settings

    def format(
        self, architecture: Architecture, entry: Entry, original: Format = _BFLOAT16
    ) -> Format:
        columns = entry.shape[-1]
        if entry.role not in ROLES or columns % 32:
            return original
        rule = self._rule_for(architecture, entry) or self._usual_rule(architecture, entry)
        if rule.scheme in _NARROW and _is_draft_head(architecture, entry):
            rule = Rule("int8")
        if rule.scheme == "none":
            return original
        if rule.scheme in _ONE_FORMAT:
            return _ONE_FORMAT[rule.scheme]
        most = rule.group_size or _DEFAULT_GROUPS[rule.scheme]
        group = max(size for size in GROUP_SIZES if size <= most and columns % size == 0)
        if rule.scheme == "nf4":
            return NF4._replace(group=group)
        return Format("int4" if rule.scheme == "int4" else "int8", group)

    def insists_on(self, architecture: Architecture, entry: Entry) -> bool:
        """Whether the user has chosen this matrix's scheme."""
        return bool(self.scheme or self._rule_for(architecture, entry))

    def installed_bytes(self, architecture: Architecture, mtp_layers: int = 0) -> int:
        """Estimated from the config alone, which assumes a bf16 original."""
        inventory = Inventory(architecture)
        entries = list(inventory)
        for extra in range(mtp_layers):
            entries += inventory.layer(len(architecture.layers) + extra)
        return sum(self.format(architecture, e).stored_bytes(*e.shape) for e in entries)

    def check(self, architecture: Architecture) -> None:
        """Refuses rules that miss this model."""
        if not self.rules:
            return
        inventory = Inventory(architecture)
        matrices = [entry for entry in inventory if entry.role in ROLES]
        for number, rule in enumerate(self.rules, 1):
            _check_rule(rule, f"Rule {number} of the recipe", architecture, matrices)

    def _rule_for(self, architecture: Architecture, entry: Entry) -> Rule | None:
        return next((r for r in reversed(self.rules) if r.covers(architecture, entry)), None)

    def _usual_rule(self, architecture: Architecture, entry: Entry) -> Rule:
        scheme = self.scheme or DEFAULT_SCHEME
        if scheme == "none" or short_name(entry) in _GATES:
            return Rule("none")
        # A token reads one row of an untied embedding, and other engines cannot open it packed.
        if entry.role == "embedding" and not architecture.tied_head:
            return Rule("none")
        # Beside experts in int2, these bytes do more good there. See `_int3_matrices`.
        if scheme == "int2" and _is_int4_beside_int2(entry):
            return Rule("int4")
        # Every token reads the whole head. At 8 bits, small groups are the most exact.
        if entry.role in ("embedding", "head"):
            return Rule("int8")
        # Routed experts hold most of the bytes and matter least each, so they alone get few bits.
        if scheme in _NARROW and entry.role != bulk_role(architecture):
            return Rule("int8")
        if scheme == "int2":
            layer = Inventory(architecture).layer_of(entry)
            if (layer, short_name(entry)) in _int3_matrices(architecture):
                return Rule("int3")
        return Rule(scheme, self.group_size)


def recipe_format(architecture: Architecture, entry: Entry) -> Format:
    """The format that the default recipe gives an entry of a bf16 original."""
    return Recipe().format(architecture, entry)


def bulk_role(architecture: Architecture) -> str:
    return "expert" if architecture.moe_layers else "mlp"


def bulk_mlps(architecture: Architecture, layer: int) -> list[MlpEntries]:
    inventory = Inventory(architecture)
    mlps = inventory.experts(layer) if architecture.moe_layers else [inventory.dense_mlp(layer)]
    return [mlp for mlp in mlps if mlp]


def _is_int4_beside_int2(entry: Entry) -> bool:
    """MLA's up-projection is spared: it is small, and makes every key and value."""
    return entry.role in ("attention", "embedding", "head") and short_name(entry) != "kv_b_proj"


@functools.lru_cache(maxsize=4)
def _int3_matrices(architecture: Architecture) -> set[tuple[int, str]]:
    """The layers and names on which int2 spends what int4 saves in attention and the head.

    The first and last quarter of the layers matter most. Their down matrices come first.
    """
    inventory, count = Inventory(architecture), len(architecture.layers)
    mixers = (entry for layer in range(count) for entry in inventory.mixer(layer).values())
    narrowed = filter(_is_int4_beside_int2, (inventory.embedding, *mixers))
    room = _BITS_SAVED_BY_INT4 * sum(math.prod(entry.shape) for entry in narrowed)
    outer = [layer for depth in range(count // 4) for layer in (depth, count - 1 - depth)]
    chosen: set[tuple[int, str]] = set()
    for side in (slice(-1, None), slice(-1)):
        for layer in outer:
            entries = [entry for mlp in bulk_mlps(architecture, layer) for entry in mlp[side]]
            if (room := room - sum(math.prod(entry.shape) for entry in entries)) < 0:
                return chosen
            chosen |= {(layer, short_name(entry)) for entry in entries}
    return chosen


def _is_draft_head(architecture: Architecture, entry: Entry) -> bool:
    """Whether it is an MTP layer's own matrix. At 4 bits its drafts are reported to be rejected.

    The routed experts of DeepSeek's, which are gigabytes, count as any others.
    """
    if entry.role == "expert" and not architecture.mtp_apart:
        return False
    return (Inventory(architecture).layer_of(entry) or 0) >= len(architecture.layers)


def _check_rule(rule: Rule, title: str, architecture: Architecture, matrices: list[Entry]) -> None:
    count = len(architecture.layers)
    if outside := [layer for layer in rule.layers if not -count <= layer < count]:
        raise InputError(
            f"{title} names layer {outside[0]}. This model's layers are 0 to {count - 1}."
        )
    names = sorted({short_name(entry) for entry in matrices})
    for tensor in rule.tensors:
        choose(tensor, names, f"{title}: the tensor")
    if not any(rule.covers(architecture, entry) for entry in matrices):
        raise InputError(f"{title} covers no matrix of this model. Widen it or remove it.")


def short_name(entry: Entry) -> str:
    return entry.name.rpartition(".")[2]
