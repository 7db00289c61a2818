"""What llama.cpp's converter calls each entry, and in which shape and form it leaves it."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from localmla.checkpoint.inventory import HASH_TABLE, Entry, Inventory
from localmla.checkpoint.mixers.channel_delta import ChannelDelta
from localmla.checkpoint.mixers.compressed import CompressedAttention
from localmla.checkpoint.mixers.delta import GatedDelta
from localmla.checkpoint.mixers.mamba import Mamba
from localmla.checkpoint.mixers.mla import LatentAttention
from localmla.checkpoint.mixers.relative import RelativeAttention
from localmla.checkpoint.mixers.spec import MixerSpec, Shape

# A decay is -exp of the entry. Taps by lag are transposed, and in the other order.
Form = Literal["plain", "decay", "transposed", "taps by lag"]

MLP = ("ffn_gate", "ffn_up", "ffn_down")
HALVES = ("attn_k_b", "attn_v_b")
# Some files hold two matrices that read the same input as one, the first above the second.
PAIRS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    **{f"{mix}_down_inject": (f"{mix}_down", f"{mix}_inject") for mix in ("hc_attn", "hc_ffn")},
}
NGRAM_TABLE = "per_layer_token_embd.weight"

_ATTENTION = {  # by module
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "sinks": "attn_sinks",
    "q_a_proj": "attn_q_a",
    "q_a_layernorm": "attn_q_a_norm",
    "q_b_proj": "attn_q_b",
    "kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "kv_a_layernorm": "attn_kv_a_norm",
    "kv_b_proj": "attn_kv_b",
    "k_b_proj": "attn_k_b",
    "v_b_proj": "attn_v_b",
}
_COMPRESSED = {
    "wq_a": "attn_q_a",
    "q_norm": "attn_q_a_norm",
    "wq_b": "attn_q_b",
    "wkv": "attn_kv",
    "kv_norm": "attn_kv_a_norm",
    "attn_sink": "attn_sinks",
    "wo_a": "attn_output_a",
    "wo_b": "attn_output_b",
    "indexer.weights_proj": "indexer.proj",
    "indexer.wq_b": "indexer.attn_q_b",
    **{
        f"{module}.{part}": f"{owner}_compressor_{part.removeprefix('w')}"
        for module, owner in {"compressor": "attn", "indexer.compressor": "indexer"}.items()
        for part in ("wkv", "wgate", "ape", "norm")
    },
}
_INDEXER = {
    "q_proj": "q_proj",
    "k_proj": "k_proj",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
    "k_norm": "k_norm",
    "weights_proj": "proj",
    "wk": "attn_k",
    "wq_b": "attn_q_b",
}
_RECURRENT = {
    "in_proj": "ssm_in.weight",
    "in_proj_qkvz": "ssm_in.weight",
    "in_proj_qkv": "attn_qkv.weight",
    "in_proj_z": "attn_gate.weight",
    "in_proj_ba": "ssm_ba.weight",
    "in_proj_b": "ssm_beta.weight",
    "in_proj_a": "ssm_alpha.weight",
    "conv1d.weight": "ssm_conv1d.weight",
    "conv1d.bias": "ssm_conv1d.bias",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "dt_bias": "ssm_dt.bias",
    "norm.weight": "ssm_norm.weight",
    "out_proj": "ssm_out.weight",
}
_CHANNEL_DELTA = {
    **{f"{part}_proj": f"attn_{part}.weight" for part in "qkv"},
    **{f"{part}_conv1d.weight": f"ssm_conv1d_{part}.weight" for part in "qkv"},
    **{f"{part}_proj": f"ssm_{part}.weight" for part in ("f_a", "f_b", "g_a", "g_b")},
    **{short: _RECURRENT[short] for short in ("A_log", "dt_bias")},
    "b_proj": "ssm_beta.weight",
    "o_norm.weight": "ssm_norm.weight",
    "o_proj": "attn_output.weight",
}
_POOLING = {"indexer.wgate": "gate", "indexer.index_kpool_compress_ape": "ape"}
_RELATIVE = {
    "wq_du": "attn_q",
    "wk_dv": "attn_k",
    "wv_dv": "attn_v",
    "wo_ud": "attn_output",
    "wr_du": "attn_rel",
    "gate_attn": "attn_gate",
    "attn_sink_proj": "attn_sink_proj",
    "q_l2_clip.scale": "attn_q_clip",
    "rel_l2_clip.scale": "attn_rel_clip",
    "rel_logits_proj.proj": "attn_rel_bias",
    **{f"{kv}_sconv.{taps}": f"attn_{kv}_conv" for kv in "kv" for taps in ("weight", "static_w")},
    **{f"{kv}_sconv.weight_proj": f"attn_{kv}_conv_proj" for kv in "kv"},
}
_FORMS: dict[str, Form] = {
    "A_log": "decay",
    "rel_logits_proj.proj": "transposed",
    "k_sconv.static_w": "taps by lag",
    "v_sconv.static_w": "taps by lag",
}
_ROUTER_VECTORS = {
    "bias": "exp_probs_b.bias",
    "picks": f"ffn_gate_{HASH_TABLE}.weight",
    "logit_bias": "ffn_gate_inp.bias",
    "scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",  # it may include NVFP4's factors
}
_AROUND = {  # by the keys of `Inventory.extra_norms` and `Inventory.summing`
    "post_attention_layernorm": "post_attention_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "layer_scalar": "layer_output_scale",
    "attn_query": "attn_res_query",
    "mlp_query": "ffn_res_query",
    "attn_sconv": "attn_post_conv",
    "mlp_sconv": "ffn_post_conv",
    "message_queries": "loop_msg_query",
    **{
        f"controllers.{ours}.{part}_weight": f"loop_{theirs}_ctrl_{part}"
        for ours, theirs in {"attn": "q", "k": "k", "v": "v", "mlp": "ffn"}.items()
        for part in ("down", "forget", "gain")
    },
}


class Named(NamedTuple):
    entry: Entry
    name: str
    shape: Shape
    form: Form = "plain"


class Stack(NamedTuple):
    """A tensor with the rows of several entries, from top to bottom."""

    entries: tuple[Entry, ...]
    name: str
    shape: Shape


def outer_names(inventory: Inventory) -> list[Named]:
    """The embedding and the head may have rows that only pad the vocabulary."""
    names = {inventory.head: "output", inventory.embedding: "token_embd"}
    rows = inventory.architecture.padded_vocabulary or inventory.architecture.vocabulary
    shapes = {entry: (rows, entry.shape[1]) for entry in names}
    names.update(
        zip(inventory.outer_summing, ("token_embd_norm", "output_res_query"), strict=False)
    )
    names |= {entry: f"output_hc_{key}" for key, entry in inventory.last_mix.items()}
    names[inventory.final_norm] = "output_hc_norm" if _is_gated(inventory) else "output_norm"
    return [Named(e, f"{names[e]}.weight", shapes.get(e, e.shape)) for e in inventory.outer()]


def _is_gated(inventory: Inventory) -> bool:
    return inventory.architecture.gated_streams is not None


def blocks_of(inventory: Inventory, layer: int) -> tuple[str, str]:
    """The prefixes of a layer's mixer and of its MLP. An MTP layer is never split."""
    architecture = inventory.architecture
    if (past := layer - len(architecture.layers)) >= 0:
        return (f"blk.{architecture.stored_numbers[-1] + past}",) * 2
    number = architecture.stored_numbers[layer]
    return f"blk.{number}", f"blk.{number + architecture.names.split_layers}"


def mixer_names(inventory: Inventory, layer: int) -> dict[str, Named]:
    """By the names that the mixer declares."""
    spec, (block, _) = inventory.architecture.layer(layer).mixer, blocks_of(inventory, layer)
    return {
        short: Named(
            entry,
            f"{block}.{_mixer_name(spec, short)}",
            _mixer_shape(spec, short, entry.shape),
            _FORMS.get(short, "plain"),
        )
        for short, entry in inventory.mixer(layer).items()
    }


def _mixer_name(spec: MixerSpec, short: str) -> str:
    if isinstance(spec, ChannelDelta):
        return _CHANNEL_DELTA[short]
    if short in _POOLING:
        return f"indexer_compressor_{_POOLING[short]}.weight"
    if isinstance(spec, GatedDelta | Mamba):
        return _RECURRENT[short]
    if isinstance(spec, RelativeAttention):
        return f"{_RELATIVE[short]}.weight"
    if isinstance(spec, CompressedAttention):
        return f"{_COMPRESSED[short.removesuffix('.weight')]}.weight"
    module, _, tensor = short.removeprefix("indexer.").partition(".")
    name = f"indexer.{_INDEXER[module]}" if short.startswith("indexer.") else _ATTENTION[module]
    return f"{name}.{tensor or 'weight'}"


def _mixer_shape(spec: MixerSpec, short: str, shape: Shape) -> Shape:
    if isinstance(spec, LatentAttention) and _ATTENTION.get(short) in HALVES:
        return spec.heads, shape[0] // spec.heads, shape[1]
    if isinstance(spec, Mamba) and short in ("A_log", "D", "norm.weight"):
        rows = spec.groups if short == "norm.weight" else spec.heads
        return rows, shape[0] // rows
    if isinstance(spec, ChannelDelta):
        return shape
    return shape[::-1] if short in _FORMS else _without_middle(shape)


def other_names(inventory: Inventory, layer: int, mlp_norm: str) -> Iterator[Named]:
    """All of a layer but its mixer and its experts' matrices.

    The router's vectors come before it, so that their `.scale` is taken for no matrix's.
    """
    (first, second), norms = blocks_of(inventory, layer), inventory.mixer_norms(layer)
    for entry, part in zip(norms, "qkv", strict=False):
        name = "attn_norm" if len(norms) == 1 else f"attn_{part}_inp_norm"
        yield Named(entry, f"{first}.{'hc_' * _is_gated(inventory)}{name}.weight", entry.shape)
    mixes = zip(("hc_attn", "hc_ffn"), inventory.stream_mixes(layer), strict=False)
    router, dense = inventory.router(layer), inventory.dense_mlp(layer) or ()
    shared = "_shexp" if router and inventory.architecture.names.shared else ""
    weights = [
        *((e, mlp_norm if first == second else "attn_norm") for e in inventory.norms(layer)[1:]),
        *((e, _AROUND[key]) for key, e in inventory.extra_norms(layer).items()),
        *((e, _AROUND[key]) for key, e in inventory.summing(layer).items()),
        *((e, f"{name}_{key}") for name, mix in mixes for key, e in mix.items()),
        *((e, f"ple_{k}".removesuffix("_proj")) for k, e in inventory.ngram_parts(layer).items()),
        *((entry, "ffn_gate_inp") for entry in router[:1]),
        *((entry, "ffn_gate_inp_shexp") for entry in [inventory.dense_gate(layer)] if entry),
        *zip(inventory.latent(layer), ("ffn_latent_down", "ffn_latent_up"), strict=False),
        *zip(dense, (name + shared for name in MLP[-len(dense) :]), strict=False),
    ]
    for entry, name in (
        *((e, _ROUTER_VECTORS[key]) for key, e in inventory.router_vectors(layer).items()),
        *zip(inventory.expert_biases(layer), (f"{name}_exps.bias" for name in MLP), strict=False),
        *((entry, f"{name}.weight") for entry, name in weights),
    ):
        yield Named(entry, f"{second}.{name}", _without_middle(entry.shape))


def expert_names(inventory: Inventory, layer: int, fused: bool) -> Iterator[Stack]:
    """If `fused`, each expert's gate and up matrix are in one stack."""
    if not (experts := inventory.experts(layer)):
        return
    block, names = blocks_of(inventory, layer)[1], MLP[-len(experts[0]) :]
    stacks = {name: [member] for member, name in enumerate(names)}
    if fused and names == MLP:
        stacks = {"ffn_gate_up": [0, 1], "ffn_down": [2]}
    for name, members in stacks.items():
        rows, columns = experts[0][members[0]].shape
        entries = tuple(expert[member] for expert in experts for member in members)
        shape = (len(experts), len(members) * rows, columns)
        yield Stack(entries, f"{block}.{name}_exps.weight", shape)


def table_names(inventory: Inventory, layer: int) -> Iterator[Stack]:
    """The n-gram table, if this layer has it."""
    if ngrams := inventory.architecture.layer(layer).ngrams:
        shape = ngrams.rows, ngrams.row_width
        yield Stack(tuple(inventory.ngram_table(layer)), NGRAM_TABLE, shape)


def mtp_names(inventory: Inventory, layer: int) -> dict[str, Named]:
    """What an MTP layer has beyond an ordinary one, and the two tables that it may have."""
    entries, (block, _) = inventory.mtp_parts(layer), blocks_of(inventory, layer)
    tables = zip(("embed_tokens", "shared_head.head"), inventory.mtp_tables(layer), strict=True)
    entries |= tables
    names = {short: short.replace(".", "_") for short in entries}
    if _is_gated(inventory):
        names |= {"shared_head.norm": "hc_head_norm", "down": "hc_head_down", "up": "hc_head_up"}
    return {s: Named(e, f"{block}.nextn.{names[s]}.weight", e.shape) for s, e in entries.items()}


def _without_middle(shape: Shape) -> Shape:
    """A convolution's `[channels, 1, taps]` loses its 1."""
    return shape[::2] if len(shape) == 3 else shape
