"""The gated delta rule: linear attention, whose memory of a sequence is a state of fixed size."""

from dataclasses import dataclass
from typing import ClassVar

from localmla.checkpoint.cache_specs import StateSpec
from localmla.checkpoint.mixers.spec import MAX_HEADS, MAX_STATE_WIDTH, MAX_TAPS, MixerSpec, Shape
from localmla.checkpoint.settings import Settings


@dataclass(frozen=True)
class GatedDelta(MixerSpec):
    """A token is projected to `[q | k | v | z | b | a]`, of which q, k and v pass a convolution.

    `z` gates the output. Each value head has a `b`, for how much it writes, and an `a`, for how
    much it forgets.
    """

    module: ClassVar[str] = "linear_attn"
    output: ClassVar[str] = "out_proj"

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    taps: int
    # Whether these are stored as one matrix, with each key head's rows together. Loading sorts it.
    fused_qkvz: bool = False
    fused_ba: bool = False
    # Value head j reads key head j % key_heads, as in GGUF files. Otherwise neighbours share one.
    tiled_values: bool = False
    sigmoid_gate: bool = False  # `z` passes a sigmoid, and not SiLU

    @property
    def parts(self) -> tuple[int, int, int, int, int, int]:
        """The widths of q, k, v, z, b and a."""
        keys, values = self.key_heads * self.key_width, self.value_heads * self.value_width
        return keys, keys, values, values, self.value_heads, self.value_heads

    @property
    def channels(self) -> int:
        """Of the convolution."""
        return sum(self.parts[:3])

    def tensors(self, hidden: int) -> dict[str, Shape]:
        return {
            **{name: (rows, hidden) for name, rows in self._heights.items()},
            "conv1d.weight": (self.channels, 1, self.taps),
            "A_log": (self.value_heads,),
            "dt_bias": (self.value_heads,),
            "norm.weight": (self.value_width,),
            "out_proj": (hidden, self.value_heads * self.value_width),
        }

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(self._heights)

    @property
    def caches(self) -> tuple[StateSpec]:
        """The convolution's last inputs, oldest first, and each value head's memory."""
        memory = self.value_heads, self.key_width, self.value_width
        return (StateSpec(((self.taps - 1, self.channels), memory)),)

    @property
    def workspace_bytes_per_token(self) -> int:
        by_head = 4 * self.value_width + 512  # its output, and a GPU's sums within a block
        return 4 * (sum(self.parts) + self.channels) + self.value_heads * by_head

    @property
    def _heights(self) -> dict[str, int]:
        *_, z, b, a = self.parts
        qkvz = {"in_proj_qkv": self.channels, "in_proj_z": z}
        ba = {"in_proj_b": b, "in_proj_a": a}
        return ({"in_proj_qkvz": self.channels + z} if self.fused_qkvz else qkvz) | (
            {"in_proj_ba": b + a} if self.fused_ba else ba
        )


def parse_delta(config: Settings, fused: bool, gates: tuple[str, ...]) -> GatedDelta:
    config.choice("hidden_act", ("silu", "swish"), "silu")  # which follows the convolution
    key_heads = config.whole("linear_num_key_heads", most=MAX_HEADS)
    value_heads = config.whole("linear_num_value_heads", most=MAX_HEADS)
    if value_heads % key_heads:
        config.refuse("linear_num_value_heads", f"a multiple of the {key_heads} key heads")
    return GatedDelta(
        key_heads=key_heads,
        value_heads=value_heads,
        key_width=config.whole("linear_key_head_dim", most=MAX_STATE_WIDTH),
        value_width=config.whole("linear_value_head_dim", most=MAX_STATE_WIDTH),
        taps=config.whole("linear_conv_kernel_dim", least=2, most=MAX_TAPS),
        fused_qkvz=fused,
        fused_ba=fused,
        sigmoid_gate=config.choice("output_gate_type", gates, "silu") == "sigmoid",
    )
