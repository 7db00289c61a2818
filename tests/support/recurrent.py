"""A mixer and a family that localmla does not ship, added the way that a real one would be.

The mixer is linear attention with a decay, after a short causal convolution. The family puts it
beside window and full attention, and runs its first two layers twice.
"""

import dataclasses
import zlib
from dataclasses import dataclass

import torch

from localmla.checkpoint.cache_specs import StateSpec
from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.families import FAMILIES, Family
from localmla.checkpoint.mixers.gqa import GroupedParser
from localmla.checkpoint.mixers.spec import MixerSpec
from localmla.checkpoint.settings import Settings
from localmla.engine.kernels.reference import ReferenceKernels, normalize
from localmla.engine.model.mixers.table import MIXERS
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix

TAPS = 3


@dataclass(frozen=True)
class DecayingAttention(MixerSpec):
    module, output = "linear_attn", "out_proj"

    width: int

    def tensors(self, hidden):
        return {
            "in_proj": (3 * self.width, hidden),
            "conv1d.weight": (3 * self.width, 1, TAPS),
            "decay": (self.width,),
            "out_proj": (hidden, self.width),
        }

    @property
    def inputs(self):
        return ("in_proj",)

    @property
    def caches(self):
        """The convolution's last inputs, and the sum of keys times values."""
        return StateSpec(((TAPS - 1, 3 * self.width),)), StateSpec(((self.width, self.width),))

    @property
    def workspace_bytes_per_token(self):
        return 32 * self.width


class DecayingMixer:
    output_bias = None

    def __init__(self, spec, weights):
        self.norm, self.inputs = weights.input_norm(), weights.matrix("in_proj")
        self.taps, self.decay = weights.vector("conv1d.weight"), weights.vector("decay")
        self.output = weights.matrix("out_proj")

    def __call__(self, kernels, x, caches, batch):
        qkv = kernels.project(x, self.inputs, self.norm)
        return kernels.decaying_attention(qkv, self.taps, self.decay, *caches, batch)

    def matrix_inputs(self, kernels, x):
        return {"in_proj": normalize(x, self.norm)}


class RecurrentKernels(ReferenceKernels):
    def decaying_attention(self, qkv, taps, decay, conv_cache, sum_cache, batch):
        [pasts], [sums], outputs = conv_cache.tensors, sum_cache.tensors, []
        keep = torch.sigmoid(4 * decay)[:, None]  # about 0.98: a token counts for some pages
        for span in batch.spans:
            read, write = batch.state_reads[span.row], batch.state_writes[span.row]
            inputs, state = torch.cat([pasts[read], qkv[span.rows]]), sums[read]
            convolved = (inputs.unfold(0, TAPS, 1) * taps[:, 0]).sum(-1) / TAPS
            for query, key, value in convolved.unflatten(1, (3, -1)):
                state = keep * state + torch.outer(key, value)
                outputs.append(query @ state / len(query))
            pasts[write], sums[write] = inputs[1 - TAPS :], state
        return torch.stack(outputs)


def _mixers(config, layers):
    full = GroupedParser()(config, layers)[0]
    windowed = dataclasses.replace(full, window=config.whole("window"))
    return [DecayingAttention(config.whole("linear_width")), windowed, full]


HYBRID = Family("HybridForCausalLM", _mixers, visits=lambda config, layers: (0, 1, 0, 1, 2))
CONFIG = {
    "model_type": "hybrid",
    "num_hidden_layers": 3,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "mlp_only_layers": [1, 2],
    "linear_width": 32,
    "window": 20,
    "vocab_size": 261,
    "max_position_embeddings": 65536,
}


def add_hybrid_family(monkeypatch):
    """All that it takes: a row in each of two tables."""
    monkeypatch.setitem(MIXERS, DecayingAttention, DecayingMixer)
    monkeypatch.setitem(FAMILIES, "hybrid", HYBRID)


class HybridWeights:
    mtp_layers = range(0)

    def __init__(self):
        self.architecture = parse_architecture(Settings(CONFIG, "config.json"))

    def format(self, entry):
        return Format("float32")

    def matrix(self, entry):
        return Matrix.plain(_noise(entry) * entry.shape[1] ** -0.5)

    def vector(self, entry):
        return 1 + _noise(entry) / 5


def _noise(entry):
    generator = torch.Generator().manual_seed(zlib.crc32(entry.name.encode()))
    return torch.randn(entry.shape, generator=generator)
