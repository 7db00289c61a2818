"""What the rest of localmla asks of a token mixer before any weight is loaded."""

from abc import ABC, abstractmethod
from typing import ClassVar

from localmla.checkpoint.cache_specs import CacheSpec, PagedSpec
from localmla.checkpoint.rope import Rope

Shape = tuple[int, ...]

MAX_HEADS = MAX_HEAD_WIDTH = 1024
MAX_STATE_WIDTH = 128  # a GPU keeps a recurrent head's memory in registers
MAX_TAPS = 8  # of a convolution


class MixerSpec(ABC):
    """The part of a layer that lets a token see earlier ones. Subclasses are frozen dataclasses."""

    module: ClassVar[str] = "self_attn"  # its tensors lie under `model.layers.N.{module}.`
    output: ClassVar[str] = "o_proj"  # the matrix whose product is added to the residual

    @abstractmethod
    def tensors(self, hidden: int) -> dict[str, Shape]:
        """Shapes by name: a matrix's module (`q_proj`), or any other tensor (`q_norm.weight`)."""

    @property
    @abstractmethod
    def inputs(self) -> tuple[str, ...]:
        """The matrices that read the layer's input. They are multiplied as one, in this order."""

    @property
    @abstractmethod
    def caches(self) -> tuple[CacheSpec, ...]:
        """What one visit to the layer remembers of a sequence."""

    @property
    def input_norms(self) -> tuple[str, ...]:
        """The modules of the norms before it, if it names them and not its family."""
        return ()

    @property
    def nested_matrices(self) -> tuple[str, ...]:
        """Those in modules of its own (`indexer.wk`). Any other name with a dot is no matrix's."""
        return ()

    @property
    def standalone(self) -> "MixerSpec":
        """The same, but taking nothing from the layers before it, as an MTP layer's must."""
        return self

    @property
    def kernel_matrices(self) -> tuple[str, ...]:
        """The matrices that its own kernel reads. Unlike plain projections, they stay in VRAM."""
        return ()

    @property
    def key_bytes(self) -> int:
        """Of one token's keys and values, in the form in which a prompt attends to them."""
        return sum(c.token_bytes("bfloat16") for c in self.caches if isinstance(c, PagedSpec))

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return ()

    @property
    @abstractmethod
    def workspace_bytes_per_token(self) -> int:
        """An upper bound on the temporary tensors of a step."""
