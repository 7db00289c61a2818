"""The tensors that an architecture implies: their names, shapes and roles."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from localmla.checkpoint.architecture import Architecture, LatentAttention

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
        for layer in range(self.architecture.layers):
            yield from self.layer(layer)

    def layer(self, layer: int) -> Iterator[Entry]:
        """A layer past the last is one for multi-token prediction (MTP)."""
        yield from self.norms(layer)
        yield from self.attention(layer).values()
        yield from self.dense_mlp(layer) or ()
        yield from self.router(layer)
        for expert in self.experts(layer):
            yield from expert
        if layer >= self.architecture.layers:
            yield from self.prediction_parts(layer).values()

    def prediction_parts(self, layer: int) -> dict[str, Entry]:
        """What an MTP layer has beyond an ordinary one, by short names."""
        prefix, hidden = f"model.layers.{layer}", self.architecture.hidden
        parts = {"eh_proj": Entry(f"{prefix}.eh_proj", (hidden, 2 * hidden), "attention")}
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            parts[norm] = Entry(f"{prefix}.{norm}.weight", (hidden,), "vector")
        return parts

    def prediction_tables(self, layer: int) -> dict[Entry, Entry]:
        """An MTP layer's own embedding and head, each with the main one that it may repeat."""
        prefix = f"model.layers.{layer}"
        return {
            self.embedding._replace(name=f"{prefix}.embed_tokens"): self.embedding,
            Entry(f"{prefix}.shared_head.head", self.head.shape, "head"): self.head,
        }

    def norms(self, layer: int) -> list[Entry]:
        return [
            Entry(f"model.layers.{layer}.{name}.weight", (self.architecture.hidden,), "vector")
            for name in ("input_layernorm", "post_attention_layernorm")
        ]

    def attention(self, layer: int) -> dict[str, Entry]:
        """Entries by their short names, such as `o_proj`."""
        spec, hidden = self.architecture.attention, self.architecture.hidden
        queries = spec.heads * spec.query_width
        shapes: dict[str, tuple[int, ...]] = {}
        if isinstance(spec, LatentAttention) and spec.query_rank:
            shapes["q_a_proj"] = (spec.query_rank, hidden)
            shapes["q_a_layernorm"] = (spec.query_rank,)
            shapes["q_b_proj"] = (queries, spec.query_rank)
        else:
            shapes["q_proj"] = (queries, hidden)
        if isinstance(spec, LatentAttention):
            shapes["kv_a_proj_with_mqa"] = (spec.rank + spec.rope.width, hidden)
            shapes["kv_a_layernorm"] = (spec.rank,)
            shapes["kv_b_proj"] = (spec.heads * (spec.nope_width + spec.value_width), spec.rank)
        else:
            shapes["k_proj"] = shapes["v_proj"] = (spec.cache_heads * spec.query_width, hidden)
            if spec.head_norms:
                shapes["q_norm"] = shapes["k_norm"] = (spec.query_width,)
        shapes["o_proj"] = (hidden, spec.heads * spec.value_width)
        prefix = f"model.layers.{layer}.self_attn"
        return {
            name: Entry(f"{prefix}.{name}", shape, "attention")
            if len(shape) == 2
            else Entry(f"{prefix}.{name}.weight", shape, "vector")
            for name, shape in shapes.items()
        }

    def attention_inputs(self, layer: int) -> list[Entry]:
        """The matrices that multiply the layer's input."""
        names = ("q_proj", "q_a_proj", "kv_a_proj_with_mqa", "k_proj", "v_proj")
        entries = self.attention(layer)
        return [entries[name] for name in names if name in entries]

    def alike(self, layer: int) -> list[list[Entry]]:
        """Sets of matrices that must share a format, because one kernel multiplies them.

        Those that also share an input, such as an MLP's gate and up, must share their order.
        """
        sets = [self.attention_inputs(layer)]
        if dense := self.dense_mlp(layer):
            sets.append([dense.gate, dense.up])
        if experts := self.experts(layer):
            sets.append([entry for expert in experts for entry in expert[:2]])
            sets.append([expert.down for expert in experts])
        return sets

    def dense_mlp(self, layer: int) -> MlpEntries | None:
        """The MLP that every token runs: a dense layer's own, or the shared experts."""
        mixture = self.architecture.mixture
        if not (mixture and self._is_sparse(layer)):
            return self._mlp(self.block(layer), self.architecture.dense_width, "mlp")
        if mixture.shared_width:
            return self._mlp(f"{self.block(layer)}.shared_experts", mixture.shared_width, "mlp")
        return None

    def router(self, layer: int) -> list[Entry]:
        """The router's matrix, then its bias if it has one."""
        mixture = self.architecture.mixture
        if not (mixture and self._is_sparse(layer)):
            return []
        name = f"{self.block(layer)}.{self.architecture.names.router}"
        matrix = Entry(name, (mixture.experts, self.architecture.hidden), "router")
        bias = Entry(f"{name}.e_score_correction_bias", (mixture.experts,), "vector")
        return [matrix, bias] if mixture.biased else [matrix]

    def experts(self, layer: int) -> list[MlpEntries]:
        mixture = self.architecture.mixture
        if not (mixture and self._is_sparse(layer)):
            return []
        return [self.expert(layer, number) for number in range(mixture.experts)]

    def expert(self, layer: int, number: int) -> MlpEntries:
        mixture = self.architecture.mixture
        assert mixture
        return self._mlp(f"{self.block(layer)}.experts.{number}", mixture.width, "expert")

    def block(self, layer: int) -> str:
        return f"model.layers.{layer}.{self.architecture.names.block}"

    def _is_sparse(self, layer: int) -> bool:
        return self.architecture.sparse[min(layer, self.architecture.layers - 1)]

    def _mlp(self, prefix: str, width: int, role: Role) -> MlpEntries:
        gate, up, down = self.architecture.names.gate_up_down
        hidden = self.architecture.hidden
        return MlpEntries(
            Entry(f"{prefix}.{gate}", (width, hidden), role),
            Entry(f"{prefix}.{up}", (width, hidden), role),
            Entry(f"{prefix}.{down}", (hidden, width), role),
        )
