"""A GGUF file's metadata, read as the settings of its architecture."""

from collections.abc import Mapping
from typing import Any

from localmla.checkpoint.families import MAX_LAYERS
from localmla.checkpoint.gguf.header import TensorInfo
from localmla.checkpoint.settings import Settings

Config = dict[str, Any]


class Facts(Settings):
    """A file's metadata. Keys of its architecture are asked for without that prefix."""

    def __init__(self, metadata: Settings, prefix: str, tensors: Mapping[str, TensorInfo]) -> None:
        values = {key.removeprefix(prefix): _common(v) for key, v in metadata.values.items()}
        super().__init__(values, metadata.origin)
        self.tensors = tensors

    def has(self, *names: str) -> bool:
        """Whether any layer has a tensor of one of these names."""
        return any(name.split(".", 2)[-1] in names for name in self.tensors)

    def count(self, key: str) -> int:
        """0 if it is missing."""
        return self.whole(key, 0, least=0)

    def factor(self, key: str, default: float = 1.0) -> float:
        """To llama.cpp, a factor of 0 is none."""
        return self.number(key, 0, zero=True) or default

    def size(self, key: str, default: int | None = None) -> int:
        """Some files list it by layer, with 0 for the layers that lack that part."""
        used = list(filter(None, self.items(key)))
        return self.with_values({key: used} if used else {}).whole(key, default)

    def by_layer(self, key: str) -> list[Any]:
        """Without the MTP layers. It is empty if the key is missing."""
        values, layers = self.items(key), min(self.layers, MAX_LAYERS + 1)
        if 1 < len(values) < layers:
            self.refuse(key, f"a value for each of {layers} layers")
        return values * layers if len(values) == 1 else values[:layers]

    def with_values(self, values: Mapping[str, Any]) -> "Facts":
        return Facts(Settings({**self.values, **values}, self.origin), "", self.tensors)

    @property
    def layers(self) -> int:
        return self.whole("block_count") - self.count("nextn_predict_layers")

    @property
    def norm_eps(self) -> float:
        """Nemotron's files give it as that of a LayerNorm."""
        usual, other = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
        return self.number(other if other in self and usual not in self else usual)

    @property
    def head_width(self) -> int:
        usual = self.whole("embedding_length") // self.size("attention.head_count")
        return self.whole("attention.key_length", usual)


def _common(value: Any) -> Any:
    """Some writers repeat a size for each layer."""
    is_repeated = isinstance(value, list) and value and value.count(value[0]) == len(value)
    return value[0] if is_repeated else value
