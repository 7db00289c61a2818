"""The tensors that an architecture implies: their names, shapes and roles."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from localmla.checkpoint.architecture import Architecture

Role = Literal["embedding", "head", "attention", "mlp", "expert", "router", "vector"]


class Entry(NamedTuple):
    """A matrix is named by its module (`...q_proj`), a vector by its tensor (`...norm.weight`)."""

    name: str
    shape: tuple[int, ...]
    role: Role


class MlpEntries(NamedTuple):
    gate: Entry
    up: Entry
    down: Entry


class Inventory:
    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        table = (architecture.vocabulary, architecture.hidden)
        self.embedding = Entry("model.embed_tokens", table, "embedding")
        self.head = self.embedding if architecture.tied_head else Entry("lm_head", table, "head")
        self.final_norm = Entry("model.norm.weight", (architecture.hidden,), "vector")

    def outer(self) -> list[Entry]:
        """Everything outside the layers."""
        return list(dict.fromkeys([self.embedding, self.final_norm, self.head]))

    def __iter__(self) -> Iterator[Entry]:
        yield from self.outer()
        for layer in range(len(self.architecture.layers)):
            yield from self.layer(layer)

    def layer(self, layer: int) -> Iterator[Entry]:
        """A layer past the last is one for multi-token prediction (MTP)."""
        yield from self.norms(layer)
        yield from self.mixer(layer).values()
        yield from self.dense_mlp(layer) or ()
        yield from self.router(layer)
        for expert in self.experts(layer):
            yield from expert
        if layer >= len(self.architecture.layers):
            yield from self.mtp_parts(layer).values()

    def mtp_parts(self, layer: int) -> dict[str, Entry]:
        """What an MTP layer has beyond an ordinary one, by short names."""
        prefix, hidden = f"model.layers.{layer}", self.architecture.hidden
        parts = {"eh_proj": Entry(f"{prefix}.eh_proj", (hidden, 2 * hidden), "attention")}
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            parts[norm] = Entry(f"{prefix}.{norm}.weight", (hidden,), "vector")
        return parts

    def mtp_tables(self, layer: int) -> dict[Entry, Entry]:
        """An MTP layer's embedding and head, each with the main one that it may be a copy of."""
        prefix = f"model.layers.{layer}"
        return {
            self.embedding._replace(name=f"{prefix}.embed_tokens"): self.embedding,
            Entry(f"{prefix}.shared_head.head", self.head.shape, "head"): self.head,
        }

    def norms(self, layer: int) -> list[Entry]:
        """The one before the mixer, and the one before the MLP."""
        return [
            Entry(f"model.layers.{layer}.{name}.weight", (self.architecture.hidden,), "vector")
            for name in ("input_layernorm", "post_attention_layernorm")
        ]

    def mixer(self, layer: int) -> dict[str, Entry]:
        """The mixer's entries, by the names that it declares, such as `o_proj`."""
        spec = self.architecture.layer(layer).mixer
        prefix = f"model.layers.{layer}.{spec.module}"
        return {
            name: Entry(f"{prefix}.{name}", shape, "attention" if len(shape) == 2 else "vector")
            for name, shape in spec.tensors(self.architecture.hidden).items()
        }

    def mixer_inputs(self, layer: int) -> list[Entry]:
        """The matrices that multiply the layer's input."""
        entries = self.mixer(layer)
        return [entries[name] for name in self.architecture.layer(layer).mixer.inputs]

    def mixer_products(self, layer: int) -> list[list[Entry]]:
        """The mixer's matrices, with those that are multiplied as one in one list."""
        inputs = self.mixer_inputs(layer)
        matrices = (entry for entry in self.mixer(layer).values() if entry.role != "vector")
        return [inputs, *([entry] for entry in matrices if entry not in inputs)]

    def dense_mlp(self, layer: int) -> MlpEntries | None:
        """The MLP that every token runs: a dense layer's only one, or the shared experts."""
        mlp = self.architecture.layer(layer).mlp
        prefix = self.block(layer) + (".shared_experts" if mlp.mixture else "")
        return self._mlp(prefix, mlp.dense_width, "mlp") if mlp.dense_width else None

    def router(self, layer: int) -> list[Entry]:
        """The router's matrix, then its bias if it has one."""
        if not (mixture := self.architecture.layer(layer).mlp.mixture):
            return []
        block, names, hidden = self.block(layer), self.architecture.names, self.architecture.hidden
        matrix = Entry(f"{block}.{names.router}", (mixture.experts, hidden), "router")
        bias = Entry(f"{block}.{names.router_bias}", (mixture.experts,), "vector")
        return [matrix, bias] if mixture.biased else [matrix]

    def experts(self, layer: int) -> list[MlpEntries]:
        mixture = self.architecture.layer(layer).mlp.mixture
        return [self.expert(layer, number) for number in range(mixture.experts if mixture else 0)]

    def expert(self, layer: int, number: int) -> MlpEntries:
        mixture = self.architecture.layer(layer).mlp.mixture
        assert mixture
        return self._mlp(f"{self.block(layer)}.experts.{number}", mixture.width, "expert")

    def block(self, layer: int) -> str:
        return f"model.layers.{layer}.{self.architecture.names.block}"

    def _mlp(self, prefix: str, width: int, role: Role) -> MlpEntries:
        gate, up, down = self.architecture.names.gate_up_down
        hidden = self.architecture.hidden
        return MlpEntries(
            Entry(f"{prefix}.{gate}", (width, hidden), role),
            Entry(f"{prefix}.{up}", (width, hidden), role),
            Entry(f"{prefix}.{down}", (hidden, width), role),
        )
