"""The tensors that an architecture implies: their names, shapes and roles."""

import bisect
import itertools
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from localmla.checkpoint.architecture import UNGATED, Architecture
from localmla.checkpoint.streams import SinkhornStreams

Role = Literal["embedding", "head", "attention", "mlp", "expert", "router", "table", "vector"]

HASH_TABLE = "tid2eid"  # the end of the name of each token's experts, which are read as floats
_MTP_PARTS = ("eh_proj", "enorm", "hnorm", "shared_head.norm")


class Entry(NamedTuple):
    """A matrix is named by its module (`...q_proj`), a vector by its tensor (`...norm.weight`).

    A "vector" is any tensor that always stays in floats, whatever its shape. A "table" is a shard
    of the n-gram table: a matrix that is never loaded, and keeps its format.
    """

    name: str
    shape: tuple[int, ...]
    role: Role


class MlpEntries(tuple[Entry, ...]):
    """The gate, unless the MLP has none, then up and down."""

    def __new__(cls, *entries: Entry) -> "MlpEntries":
        return super().__new__(cls, entries)

    @property
    def gate_up(self) -> tuple[Entry, ...]:
        """Those that read the MLP's input."""
        return self[:-1]

    @property
    def gate(self) -> Entry:
        return self[-3]

    @property
    def up(self) -> Entry:
        return self[-2]

    @property
    def down(self) -> Entry:
        return self[-1]


class Inventory:
    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        table = (architecture.vocabulary, architecture.hidden)
        self.embedding = Entry(architecture.names.embedding, table, "embedding")
        self.head = self.embedding if architecture.tied_head else Entry("lm_head", table, "head")
        self.final_norm = self._residual_norm(architecture.names.final_norm)
        self.last_mix = self._last_mix(self.final_norm, "model")  # of the streams, if any
        # What a residual that is no plain sum needs outside the layers. Block sums have a norm of
        # the embedding, and the query of the last sums.
        self.outer_summing = list(self.last_mix.values())
        if architecture.layers[0].summing:
            query = Entry("model.attn_res.output_query", (architecture.hidden,), "vector")
            self.outer_summing = [self._norm("model.embed_norm"), query]

    def outer(self) -> list[Entry]:
        """Everything outside the layers."""
        return [*dict.fromkeys([self.embedding, self.final_norm, self.head]), *self.outer_summing]

    def __iter__(self) -> Iterator[Entry]:
        yield from self.outer()
        for layer in range(len(self.architecture.layers)):
            yield from self.layer(layer)

    def layer(self, layer: int) -> Iterator[Entry]:
        """A layer past the last is one for multi-token prediction (MTP)."""
        yield from self.norms(layer)
        yield from self.mixer(layer).values()
        yield from self.dense_mlp(layer) or ()
        yield from self._beyond_norms(layer)
        yield from self.ngram_table(layer)
        for expert in self.experts(layer):
            yield from expert
        if layer >= len(self.architecture.layers):
            yield from self.mtp_parts(layer).values()

    def prefix(self, layer: int) -> str:
        """Of the layer's tensors, or with `Names.split_layers` of its mixer's."""
        return self._prefix(layer, 0)

    def mlp_prefix(self, layer: int) -> str:
        return self._prefix(layer, self.architecture.names.split_layers)

    def layer_of(self, entry: Entry) -> int | None:
        """None for an entry outside the layers."""
        if entry.name.startswith("mtp."):
            return len(self.architecture.layers)
        found = re.match(r"model\.layers\.(\d+)\.", entry.name)
        if found and self.architecture.names.split_layers:
            return bisect.bisect(self.architecture.stored_numbers, int(found[1])) - 1
        return int(found[1]) if found else None

    def gain_offset(self, entry: Entry) -> float:
        """What is added to a vector's stored values: 1 for a norm that is centred on zero."""
        is_norm = entry.role == "vector" and "norm" in entry.name
        gated = entry.name.endswith(".linear_attn.norm.weight")  # the one that never is
        return float(self.architecture.centred_norms and is_norm and not gated)

    def mtp_parts(self, layer: int) -> dict[str, Entry]:
        """What an MTP layer has beyond an ordinary one, by short names."""
        hidden, paths = self.architecture.hidden, [f"{self.prefix(layer)}.{p}" for p in _MTP_PARTS]
        if self.architecture.mtp_apart:
            paths = [f"mtp.{module}" for module in self.architecture.names.mtp]
        modules = dict(zip(_MTP_PARTS, paths, strict=True))
        parts = {short: self._norm(module) for short, module in modules.items()}
        parts |= {short: self._residual_norm(modules[short]) for short in _MTP_PARTS[2:]}
        projection = Entry(modules["eh_proj"], (hidden, 2 * hidden), "attention")
        return parts | {"eh_proj": projection} | self.mtp_last_mix(layer, parts["shared_head.norm"])

    def mtp_last_mix(self, layer: int, norm: Entry) -> dict[str, Entry]:
        """With which the head reads an MTP layer's streams, beside its last `norm`."""
        return self._last_mix(norm, self.prefix(layer))

    def mtp_tables(self, layer: int) -> dict[Entry, Entry]:
        """An MTP layer's embedding and head, each with the main one that it may be a copy of."""
        prefix = self.prefix(layer)
        return {
            self.embedding._replace(name=f"{prefix}.embed_tokens"): self.embedding,
            Entry(f"{prefix}.shared_head.head", self.head.shape, "head"): self.head,
        }

    def norms(self, layer: int) -> list[Entry]:
        """The one before the mixer, and the one before the MLP if there is one."""
        norms = self.mixer_norms(layer)[:1]
        if self.architecture.layer(layer).mlp.exists:
            module = f"{self.mlp_prefix(layer)}.{self.architecture.names.norms[1]}"
            norms.append(self._residual_norm(module))
        return norms

    def mixer_norms(self, layer: int) -> list[Entry]:
        """One for each input that the mixer takes apart from the others."""
        own, usual = self.architecture.layer(layer).mixer.input_norms, self.architecture.names.norms
        return [self._residual_norm(f"{self.prefix(layer)}.{name}") for name in own or usual[:1]]

    def extra_norms(self, layer: int) -> dict[str, Entry]:
        """What `LayerSpec.post_norms` adds, by module."""
        spec, prefix = self.architecture.layer(layer), self.prefix(layer)
        if not spec.post_norms:
            return {}
        names = ["post_attention_layernorm", "post_feedforward_layernorm"]
        if spec.mlp.mixture:  # 1 is the dense MLP's, and 2 the experts'
            names += ["pre_feedforward_layernorm_2", *(f"{names[1]}_{part}" for part in (1, 2))]
        scalar = Entry(f"{prefix}.layer_scalar", (1,), "vector")
        return {name: self._norm(f"{prefix}.{name}") for name in names} | {"layer_scalar": scalar}

    def small_tensors(self, layer: int) -> list[Entry]:
        """All of a layer that is neither its mixer's nor one of an MLP's own matrices."""
        return [*self.norms(layer), *self._beyond_norms(layer)]

    def mixer(self, layer: int) -> dict[str, Entry]:
        """The mixer's entries, by the names that it declares, such as `o_proj`."""
        spec = self.architecture.layer(layer).mixer
        prefix = f"{self.prefix(layer)}.{self.architecture.names.mixer or spec.module}"
        entries = {}
        for name, shape in spec.tensors(self.architecture.hidden).items():
            is_matrix = name in spec.nested_matrices or (len(shape) == 2 and "." not in name)
            entries[name] = Entry(f"{prefix}.{name}", shape, "attention" if is_matrix else "vector")
        return entries

    def mixer_inputs(self, layer: int) -> list[Entry]:
        """The matrices that multiply the layer's input."""
        entries = self.mixer(layer)
        return [entries[name] for name in self.architecture.layer(layer).mixer.inputs]

    def mixer_products(self, layer: int) -> list[list[Entry]]:
        """The mixer's matrices, with those that are multiplied as one in one list."""
        inputs = self.mixer_inputs(layer)
        matrices = (entry for entry in self.mixer(layer).values() if entry.role != "vector")
        return [inputs, *([entry] for entry in matrices if entry not in inputs)]

    def mlps(self, layer: int) -> list[MlpEntries]:
        """The dense one, if there is one, and the experts."""
        dense = self.dense_mlp(layer)
        return [dense, *self.experts(layer)] if dense else list(self.experts(layer))

    def dense_mlp(self, layer: int) -> MlpEntries | None:
        """The MLP that every token runs: a dense layer's only one, or the shared experts."""
        mlp = self.architecture.layer(layer).mlp
        names = self.architecture.names
        prefix = f"{self.mlp_prefix(layer)}.{names.block}"
        if mlp.mixture and names.shared:
            prefix += f".{names.shared}"
        return self._mlp(prefix, mlp.dense_width, "mlp") if mlp.dense_width else None

    def dense_gate(self, layer: int) -> Entry | None:
        if not self.architecture.layer(layer).mlp.dense_gate:
            return None
        name = f"{self.block(layer)}.{self.architecture.names.shared}_gate"
        return Entry(name, (1, self.architecture.hidden), "router")

    def router(self, layer: int) -> list[Entry]:
        """The router's matrix, then its vectors."""
        if not (mixture := self.architecture.layer(layer).mlp.mixture):
            return []
        block, names, hidden = self.block(layer), self.architecture.names, self.architecture.hidden
        matrix = Entry(f"{block}.{names.router}", (mixture.experts, hidden), "router")
        return [matrix, *self.router_vectors(layer).values()]

    def router_vectors(self, layer: int) -> dict[str, Entry]:
        """Those that it has of `bias`, `logit_bias`, `scale` and `per_expert_scale`, or `picks`."""
        if not (mixture := self.architecture.layer(layer).mlp.mixture):
            return {}
        names, vectors = self.architecture.names, {}
        if self.architecture.layer(layer).mlp.hashed:
            shape = self.architecture.vocabulary, mixture.top_k
            return {
                "picks": Entry(f"{self.block(layer)}.{names.router}.{HASH_TABLE}", shape, "vector")
            }
        if mixture.biased:
            vectors["bias"] = names.router_bias, mixture.experts
        if mixture.affine:
            vectors["logit_bias"] = f"{names.router}.bias", mixture.experts
        if mixture.learned_scales:
            vectors["scale"] = "router.scale", self.architecture.hidden
            vectors["per_expert_scale"] = "router.per_expert_scale", mixture.experts
        return {
            key: Entry(f"{self.block(layer)}.{name}", (size,), "vector")
            for key, (name, size) in vectors.items()
        }

    def expert_biases(self, layer: int) -> list[Entry]:
        """If the experts have biases: the gates', the ups' and the downs', with a row for each."""
        mixture = self.architecture.layer(layer).mlp.mixture
        if not (mixture and mixture.affine):
            return []
        matrices = self._mlp(f"{self.block(layer)}.experts", mixture.width, "vector")
        return [Entry(f"{m.name}_bias", (mixture.experts, m.shape[0]), m.role) for m in matrices]

    def experts(self, layer: int) -> list[MlpEntries]:
        mixture = self.architecture.layer(layer).mlp.mixture
        return [self.expert(layer, number) for number in range(mixture.experts if mixture else 0)]

    def expert(self, layer: int, number: int) -> MlpEntries:
        mixture = self.architecture.layer(layer).mlp.mixture
        assert mixture
        return self._mlp(f"{self.block(layer)}.experts.{number}", mixture.width, "expert")

    def block(self, layer: int) -> str:
        """The module that holds the router and the experts."""
        names, prefix = self.architecture.names, self.mlp_prefix(layer)
        return f"{prefix}.{names.block}" if names.shared else prefix

    def latent(self, layer: int) -> list[Entry]:
        """If the experts work in a latent space: the projections into it, and back."""
        mixture, hidden = self.architecture.layer(layer).mlp.mixture, self.architecture.hidden
        if not (mixture and mixture.latent):
            return []
        shapes = {"fc1": (mixture.latent, hidden), "fc2": (hidden, mixture.latent)}
        return [Entry(f"{self.block(layer)}.{n}_latent_proj", s, "mlp") for n, s in shapes.items()]

    def summing(self, layer: int) -> dict[str, Entry]:
        """What `LayerSpec.summing` adds. `message_queries` has those of q, k, v and the MLP."""
        spec, hidden = self.architecture.layer(layer), self.architecture.hidden
        prefix = self.prefix(layer)
        if not (summing := spec.summing):
            return {}
        tensors: dict[str, tuple[str, tuple[int, ...]]] = {
            "mlp_query": (f"model.attn_res.mlp_queries.{layer}", (hidden,)),
            "attn_sconv": (f"{prefix}.attn_sconv.weight", (hidden, 1, summing.taps)),
            "mlp_sconv": (f"{prefix}.mlp_sconv.weight", (hidden, 1, summing.taps)),
        }
        if not summing.reads_embedding:
            shape = (planes, hidden) if (planes := len(spec.mixer.input_norms)) > 1 else (hidden,)
            tensors["attn_query"] = f"model.attn_res.attn_queries.{layer - 1}", shape
        if rank := summing.gate_rank:
            tensors["message_queries"] = f"{prefix}.message_queries", (4, hidden)
            sides = {"down": (rank, 2 * hidden), "forget": (hidden, rank), "gain": (hidden, rank)}
            for gate, part in itertools.product(("attn", "k", "v", "mlp"), sides):
                key = f"controllers.{gate}.{part}_weight"
                tensors[key] = f"{prefix}.{key}", sides[part]
        return {key: Entry(name, shape, "vector") for key, (name, shape) in tensors.items()}

    def stream_mixes(self, layer: int) -> list[dict[str, Entry]]:
        """What `LayerSpec.streams` adds, for the mixer and for the MLP."""
        if isinstance(streams := self.architecture.layer(layer).streams, SinkhornStreams):
            modules = (f"{self.prefix(layer)}.hc_{part}" for part in ("attn", "ffn"))
            return [self._sinkhorn_mix(m, streams.count * (2 + streams.count), 3) for m in modules]
        return [self._stream_mix(norm, joins=True) for norm in self.norms(layer)]

    def ngram_parts(self, layer: int) -> dict[str, Entry]:
        """What `LayerSpec.ngrams` adds, besides the table."""
        if not (ngrams := self.architecture.layer(layer).ngrams):
            return {}
        prefix, wide = f"{self.prefix(layer)}.ple", self.architecture.residual_width
        heights = {"key_proj": wide, "value_proj": self.architecture.hidden}
        norms = ("norm_key", "norm_query", "norm_conv")
        return {
            **{
                n: Entry(f"{prefix}.{n}", (h, ngrams.width), "attention")
                for n, h in heights.items()
            },
            **{name: self._residual_norm(f"{prefix}.{name}") for name in norms},
            "conv1d": Entry(f"{prefix}.conv1d.weight", (wide, 1, ngrams.taps), "vector"),
        }

    def ngram_table(self, layer: int) -> list[Entry]:
        """Its shards, from top to bottom."""
        if not (ngrams := self.architecture.layer(layer).ngrams):
            return []
        module = f"{self.prefix(layer)}.ple.ple_embedding.ngram_embedding"
        return [
            Entry(f"{module}.shard_{number}", (rows, ngrams.row_width), "table")
            for number, rows in enumerate(ngrams.shard_rows)
        ]

    def _last_mix(self, norm: Entry, parent: str) -> dict[str, Entry]:
        if (
            isinstance(streams := self.architecture.streams, SinkhornStreams)
            and streams.learned_end
        ):
            return self._sinkhorn_mix(f"{parent}.hc_head", streams.count, 1)
        return self._stream_mix(norm, joins=False)

    def _stream_mix(self, norm: Entry, joins: bool) -> dict[str, Entry]:
        """The matrices beside a norm of the streams. Only the head's input `joins` nothing."""
        if not (streams := self.architecture.gated_streams):
            return {}
        module, wide = norm.name.removesuffix(".hc_norm.weight"), self.architecture.residual_width
        matrices = {
            "down": ("input_mix_weight_down", (streams.rank, wide)),
            "up": ("input_mix_weight_up", (wide, streams.rank)),
            **({"inject": ("block_inject_weight", (streams.count, wide))} if joins else {}),
        }
        return {k: Entry(f"{module}.{n}", shape, "attention") for k, (n, shape) in matrices.items()}

    def _sinkhorn_mix(self, module: str, rows: int, scales: int) -> dict[str, Entry]:
        """Each set of weights has one scale."""
        shapes = {
            "fn": (rows, self.architecture.residual_width),
            "base": (rows,),
            "scale": (scales,),
        }
        return {key: Entry(f"{module}_{key}", shape, "vector") for key, shape in shapes.items()}

    def _prefix(self, layer: int, half: int) -> str:
        architecture = self.architecture
        if (past := layer - len(architecture.layers)) < 0:
            return f"model.layers.{architecture.stored_numbers[layer] + half}"
        if architecture.mtp_apart:
            return f"mtp.layers.{past * (1 + architecture.names.split_layers) + half}"
        return f"model.layers.{layer}"

    def _beyond_norms(self, layer: int) -> Iterator[Entry]:
        yield from self.router(layer)
        yield from filter(None, [self.dense_gate(layer)])
        yield from self.expert_biases(layer)
        yield from self.extra_norms(layer).values()
        yield from self.mixer_norms(layer)[1:]
        yield from self.summing(layer).values()
        yield from self.latent(layer)
        yield from (entry for mix in self.stream_mixes(layer) for entry in mix.values())
        yield from self.ngram_parts(layer).values()

    def _residual_norm(self, module: str) -> Entry:
        if not self.architecture.gated_streams:
            return self._norm(module)
        return Entry(f"{module}.weight", (self.architecture.residual_width,), "vector")

    def _norm(self, module: str) -> Entry:
        return Entry(f"{module}.weight", (self.architecture.hidden,), "vector")

    def _mlp(self, prefix: str, width: int, role: Role) -> MlpEntries:
        architecture = self.architecture
        gate, up, down = architecture.names.gate_up_down
        hidden = architecture.expert_input if role == "expert" else architecture.hidden
        inputs = (up,) if architecture.layers[0].mlp.activation == UNGATED else (gate, up)
        return MlpEntries(
            *(Entry(f"{prefix}.{name}", (width, hidden), role) for name in inputs),
            Entry(f"{prefix}.{down}", (hidden, width), role),
        )
