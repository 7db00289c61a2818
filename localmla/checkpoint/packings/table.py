"""A checkpoint's tensors, each handed out once, so that what is left over can be named."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from localmla.checkpoint.quantization import Scheme
from localmla.checkpoint.shards import DamagedError, Stored
from localmla.errors import ModelError
from localmla.sizes import ceil_div

FLOATS = ("float32", "float16", "bfloat16")
E4M3 = "float8_e4m3fn"
E8M0 = ("float8_e8m0fnu", "uint8")  # a byte stands for 2^(byte - 127)
# Each multiplies, even DeepSeek's `weight_scale_inv`. `weight_scales` is from gpt-oss's stacks.
_SCALES = ("weight_scale_inv", "weight_scale", "weight_scales", "scale")
Shape = tuple[int, ...]
_ADVICE = (
    "Check that config.json and the weights belong together, "
    "or start from the maker's original model."
)


class Table(dict[str, Stored]):
    def __init__(self, tensors: dict[str, Stored], origin: Path, advice: str = _ADVICE) -> None:
        super().__init__(tensors)
        self.origin = origin
        self.advice = advice

    def shape(self, name: str) -> Shape:
        if name not in self:
            raise self.mismatch(f"the tensor {name} is missing")
        return self[name].shape

    def dtype(self, name: str) -> str:
        """Empty if there is no such tensor."""
        return self[name].dtype if name in self else ""

    def scales_of(self, module: str) -> str:
        """The name of an fp8 or fp4 matrix's scales. Empty if it has none."""
        return next((name for part in _SCALES if (name := f"{module}.{part}") in self), "")

    def claim(self, name: str, shape: Shape, dtypes: tuple[str, ...] | None = FLOATS) -> Stored:
        if (found := self.shape(name)) != shape:
            raise self.mismatch(
                f"the tensor {name} has the shape {list(found)}, "
                f"where the config implies {list(shape)}"
            )
        if dtypes and (dtype := self[name].dtype) not in dtypes:
            raise self.mismatch(
                f"the tensor {name} is {dtype}, where localmla reads {' or '.join(dtypes)}"
            )
        return self.pop(name)

    def scheme(
        self, name: str, shape: Shape, schemes: Iterable[Scheme], fits: Callable[[Scheme], bool]
    ) -> Scheme:
        """Which of the config's schemes a matrix is in.

        Its tensors' shapes decide, so the config's patterns for names are never run. Of schemes
        that come to the same, the first is taken.
        """
        fitting = sorted(filter(fits, schemes), key=lambda scheme: scheme.symmetric)
        meanings = {(s.bits, min(s.band, shape[0]), min(s.group, shape[1])) for s in fitting}
        if len(meanings) != 1:
            count = "several" if meanings else "none"
            raise self.mismatch(f"the tensors of {name} fit {count} of the config's schemes")
        return fitting[0]

    def refuse_surplus(self, names: Iterator[str]) -> None:
        if surplus := sorted(names):
            more = f" (and {len(surplus) - 1} more)" if len(surplus) > 1 else ""
            raise self.mismatch(f"the tensor {surplus[0]}{more} has no place in this model")

    def mismatch(self, problem: str) -> ModelError:
        return ModelError(f"In {self.origin}, {problem}. {self.advice}")


def grid_of(scheme: Scheme, rows: int, columns: int) -> tuple[int, int]:
    return ceil_div(rows, scheme.band), ceil_div(columns, scheme.group)


def damaged(name: str, problem: str) -> DamagedError:
    return DamagedError(f"{name} {problem}. The file is damaged: download the model again.")
