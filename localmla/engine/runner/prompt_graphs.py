"""Short chunks of a prompt as CUDA graphs. Launched from Python, they would leave the GPU idle.

A graph cannot follow spans. So each row attends alone, and takes its turn at a recurrent state, as
in decode: one graph then serves any step of its size, in every family.
"""

import functools

from localmla.engine.cache.layout import decode_bytes
from localmla.engine.kernels.gpu.backend import LONGEST_DECODED_SPAN
from localmla.engine.kernels.gpu.common import power_of_two
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.planning.plan import GRAPH_TOKENS, Plan
from localmla.engine.runner.executor import EagerExecutor, Forward
from localmla.engine.runner.input_batch import Rows, spans_of
from localmla.engine.runner.model import Activations
from localmla.engine.scheduler.step import ScheduledTokens, Step
from localmla.platform.cuda import Cuda
from localmla.sizes import MIB

# What a multiprocessor gets through in a layer, in about half the time that Python takes to launch
# that layer: tokens, and bytes of the cache. Measured on an H200.
_TOKENS, _CACHE_BYTES = 2, 8 * MIB


class _Graph:
    """The layers for up to `size` tokens. The head and the sampler are launched while they run."""

    def __init__(self, eager: EagerExecutor, cuda: Cuda, size: int) -> None:
        self._eager, self._size = eager, size
        self._words = eager.io.upload(eager.inputs.pack([], size))
        operands = Rows(*self._words.unbind()), eager.inputs.single_spans(size), None
        self._replay, self._result = cuda.capture(functools.partial(eager.run_layers, *operands))
        self._replay()  # the first replay is slow

    def forward(self, step: Step) -> Forward:
        eager, spans = self._eager, spans_of(step.entries)
        eager.io.write(self._words, eager.inputs.pack(step.entries, self._size))
        eager.ngrams.fill(step)
        self._replay()
        count = spans[-1].rows.stop
        rows, hidden = Rows(*self._words[:, :count].unbind()), self._result.hidden[:count]
        activations = Activations(eager.model.batch(rows, spans), hidden, self._result.picks)
        return eager.with_sampling(step, rows, activations)


class PromptGraphs:
    """For steps that find every expert in VRAM. The kernels must be warm."""

    def __init__(self, eager: EagerExecutor, device: Device, cuda: Cuda, plan: Plan) -> None:
        self._eager, self._cache_type = eager, plan.cache_type
        visits = len(eager.model.decoder.visits)
        self._most_cache_bytes = visits * device.multiprocessors * _CACHE_BYTES
        # The largest go first, so that the others can reuse their memory.
        sizes = reversed(prompt_sizes(plan, device))
        self._graphs = {size: _Graph(eager, cuda, size) for size in sizes}

    def forward(self, step: Step) -> Forward:
        """Eagerly, if the step is too large, or its rows would each read too long a cache."""
        entries = step.entries
        tokens = sum(len(entry.tokens) for entry in entries)
        graph = self._graphs.get(power_of_two(tokens, GRAPH_TOKENS[0]))
        if graph and self._reread_bytes(entries) <= self._most_cache_bytes:
            return graph.forward(step)
        return self._eager.forward(step)

    def _reread_bytes(self, entries: list[ScheduledTokens]) -> int:
        """What is read of the cache by rows that would otherwise share one pass over it."""
        specs = self._eager.model.storage.layout.specs
        return sum(
            len(entry.tokens) * decode_bytes(specs, self._cache_type, entry.end)
            for entry in entries
            if len(entry.tokens) > LONGEST_DECODED_SPAN
        )


def prompt_sizes(plan: Plan, device: Device) -> list[int]:
    """A small card is soon slower than Python, and would only lose by a graph's padding."""
    most = min(plan.graph_tokens, power_of_two(_TOKENS * device.multiprocessors))
    return [size for size in GRAPH_TOKENS if size <= most]
