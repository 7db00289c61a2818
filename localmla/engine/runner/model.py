"""The decoder with its caches, and the kernels that run it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from localmla.engine.cache.storage import CacheStorage
from localmla.engine.kernels.batch import Batch, Span
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.weights import Routing
from localmla.engine.model.decoder import Decoder, Offloader
from localmla.engine.model.residual import Residual, Streams
from localmla.engine.planning.plan import most_rows
from localmla.engine.runner.input_batch import Rows


class Activations(NamedTuple):
    batch: Batch
    hidden: Tensor  # float32 [tokens, residual width], after the last layer
    picks: list[Tensor]  # int32 [tokens, top_k], for each visit to an MoE layer


class Model:
    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        storage: CacheStorage,
        block_tables: tuple[Tensor, ...],
        trace: np.ndarray | None = None,
    ) -> None:
        """For measuring, a `trace` replaces the routers' picks. It repeats along the positions."""
        self.decoder, self.kernels, self.storage = decoder, kernels, storage
        self.device = decoder.device
        self._block_tables = block_tables
        assert storage.layout.context <= decoder.rope_tables.context
        self.ngram_rows = None  # `NgramFeed` fills them for each step
        if ngrams := decoder.architecture.ngrams:
            shape = most_rows(storage.layout), ngrams.width
            self.ngram_rows = torch.zeros(shape, dtype=torch.float32, device=self.device)
        self._trace = None
        if trace is not None:
            self._trace = torch.from_numpy(trace).transpose(0, 1).contiguous().to(self.device)

    def advance_trace(self, tokens: int) -> None:
        """Between two replies. The expert cache would learn picks that came again."""
        if self._trace is not None:
            self._trace.copy_(self._trace.roll(-tokens, 1))

    def batch(self, rows: Rows, spans: tuple[Span, ...]) -> Batch:
        states = rows.state_reads, rows.state_writes
        ngrams = None if self.ngram_rows is None else self.ngram_rows[: len(rows.positions)]
        return Batch(spans, rows.positions, rows.slots, *states, self._block_tables, ngrams)

    def forward(
        self,
        tokens: Tensor,
        batch: Batch,
        offloader: Offloader | None,
        visits: Sequence[int] | None = None,
        is_read: bool = True,
    ) -> Activations:
        """Through all of the decoder's visits, unless some are given.

        Unless it `is_read`, the result's hidden state may be unfinished.
        """
        residual = self.decoder.start(self.kernels, tokens)
        visits = visits or range(len(self.decoder.visits))
        return self._run(residual, batch, [], offloader, visits, is_read)

    def resume(self, begun: Activations, offloader: Offloader | None) -> Activations:
        """After a `forward` through `decoder.visits_before_ngrams`, through the other visits."""
        visits = range(len(self.decoder.visits_before_ngrams), len(self.decoder.visits))
        streams = Streams(begun.hidden, begun.hidden)  # each layer makes its own mix of them
        return self._run(streams, begun.batch, list(begun.picks), offloader, visits)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.decoder.logits(self.kernels, hidden)

    def _run(
        self,
        residual: Residual,
        batch: Batch,
        picks: list[Tensor],
        offloader: Offloader | None,
        visits: Sequence[int],
        is_read: bool = True,
    ) -> Activations:
        def note_routing(routing: Routing, batch: Batch) -> Routing:
            if self._trace is not None:
                traced = self._trace[len(picks)]
                experts = traced.index_select(0, batch.positions % len(traced))
                routing = routing._replace(experts=experts)
            picks.append(routing.experts)
            return routing

        caches = self.storage.caches
        self.decoder.run_layers(
            self.kernels, residual, batch, caches, visits, note_routing, offloader, is_read
        )
        return Activations(batch, self.decoder.end(self.kernels, residual), picks)
