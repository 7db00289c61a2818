"""Runs a whole model on a back end, checking each operation against its reference kernel."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from localmla.bench.measure import FULL_SAMPLING
from localmla.checkpoint.reader import WeightSource
from localmla.engine.cache.pages import PagedCache
from localmla.engine.cache.state import StateCache
from localmla.engine.engine import Engine
from localmla.engine.kernels.batch import Batch, Selection
from localmla.engine.kernels.interface import Kernels, Projecting
from localmla.engine.kernels.reference import ReferenceKernels, sampling_weights
from localmla.engine.kernels.reference.sparse import compressed_keys, index_scores
from localmla.engine.kernels.sampler_state import SamplerState
from localmla.engine.kernels.weights import (
    Compressor,
    FeedForward,
    IndexHeads,
    NgramNorms,
    Norm,
    PostNorms,
    Router,
    Routing,
    ShortConvolution,
    SinkhornMix,
)
from localmla.engine.model.loading import Loader
from localmla.engine.model.mixers.mixer import Cache
from localmla.engine.planning.footprint import Footprint
from localmla.engine.planning.plan import Plan
from localmla.engine.request import Request
from localmla.engine.runner.assembly import Weights, eager_runner
from localmla.formats.matrix import Matrix, Projection
from localmla.platform.allocation import Arena

_CPU = torch.device("cpu")


def reference_of(kernels: Kernels, tokens: int) -> ReferenceKernels:
    """The reference, rounding activations where these kernels do."""
    card = getattr(kernels, "device", None)
    if card and tokens > 4:
        return ReferenceKernels(capability=card.capability)
    return ReferenceKernels(rounds=True)


class Lockstep:
    name = "lockstep"

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self.errors: dict[str, float] = defaultdict(float)  # the worst of each operation

    def embed(self, table: Matrix, tokens: Tensor, scale: float) -> Tensor:
        expected = ReferenceKernels().embed(table, tokens, scale)
        return self._compare("embed", self._kernels.embed(table, tokens, scale), expected)

    def project(self, x: Tensor, matrix: Projection, norm: Norm | None) -> Tensor:
        expected = reference_of(self._kernels, len(x)).project(x, matrix, norm)
        return self._compare("project", self._kernels.project(x, matrix, norm), expected)

    def project_groups(self, x: Tensor, matrix: Matrix) -> Tensor:
        expected = reference_of(self._kernels, len(x)).project_groups(x, matrix)
        return self._compare("project_groups", self._kernels.project_groups(x, matrix), expected)

    def project_each(self, projections: Sequence[Projecting]) -> list[Tensor]:
        expected = reference_of(self._kernels, len(projections[0][0])).project_each(projections)
        pairs = zip(self._kernels.project_each(projections), expected, strict=True)
        return [self._compare("project_each", *pair) for pair in pairs]

    def add_projection(self, residual: Tensor, x: Tensor, matrix: Matrix, scale: float) -> None:
        self._add("add_projection", residual, x, matrix, scale)

    def add_bias(self, residual: Tensor, bias: Tensor, scale: float) -> None:
        self._add("add_bias", residual, bias, scale)

    def add_normed(self, residual: Tensor, outputs: Sequence[Tensor], norms: PostNorms) -> None:
        self._add("add_normed", residual, outputs, norms)

    def cap(self, logits: Tensor, limit: float) -> None:
        expected = logits.clone()
        ReferenceKernels().cap(expected, limit)
        self._kernels.cap(logits, limit)
        self._compare("cap", logits, expected)

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        """Any other kernel returns a tensor, and writes only to its caches."""
        kernel, reference = getattr(self._kernels, name), getattr(ReferenceKernels(), name)

        def checked(*arguments: Any) -> Tensor:
            copies = [copy.deepcopy(a) if isinstance(a, Cache) else a for a in arguments]
            expected, actual = reference(*copies), kernel(*arguments)
            for cache, twin in zip(arguments, copies, strict=True):
                if isinstance(cache, StateCache):  # no output shows what is left there
                    for pair in zip(cache.tensors, twin.tensors, strict=True):
                        self._compare(name, *pair)
            return self._compare(name, actual, expected)

        return checked

    def convolve(
        self,
        x: Tensor,
        convolution: ShortConvolution,
        history: Tensor,
        batch: Batch,
        onto: Tensor | None,
    ) -> Tensor:
        twin = history.clone()
        expected = ReferenceKernels().convolve(x, convolution, twin, batch, onto)
        actual = self._kernels.convolve(x, convolution, history, batch, onto)
        self._compare("convolve", history, twin)
        return self._compare("convolve", actual, expected)

    def compress(
        self, x: Tensor, compressor: Compressor, caches: Sequence[PagedCache], batch: Batch
    ) -> None:
        twins = copy.deepcopy(caches)
        ReferenceKernels().compress(x, compressor, twins, batch)
        self._kernels.compress(x, compressor, caches, batch)
        for span in batch.spans:
            first = span.start // compressor.spec.pool
            keys = (compressed_keys(each[0], batch, span, first) for each in (caches, twins))
            self._compare("compress", *keys)

    def select_keys(
        self,
        queries: Tensor,
        weights: Tensor | None,
        heads: IndexHeads,
        cache: PagedCache,
        batch: Batch,
    ) -> Selection:
        """Rounding may swap keys whose scores nearly tie, so the scores are what is compared."""
        arguments = queries, weights, heads, cache, batch
        selection = self._kernels.select_keys(*arguments)
        for span, scores in zip(batch.spans, index_scores(*arguments), strict=True):
            best = scores.sort(descending=True).values[:, : heads.spec.budget]
            keys = selection.keys[span.rows, : best.shape[1]].long()
            keys = keys.masked_fill(best.isinf(), 0).clamp(0, max(0, scores.shape[1] - 1))
            chosen = scores.gather(1, keys).masked_fill(best.isinf(), -torch.inf)
            both = chosen.sort(descending=True).values, best
            self._compare("select_keys", *(each[best.isfinite()] for each in both))
        return selection

    def activate_low_rank(self, x: Tensor, rank: int, streams: int) -> tuple[Tensor, Tensor]:
        results = self._kernels.activate_low_rank(x, rank, streams)
        for pair in zip(
            results, ReferenceKernels().activate_low_rank(x, rank, streams), strict=True
        ):
            self._compare("activate_low_rank", *pair)
        return results

    def weigh_streams(self, x: Tensor, mix: SinkhornMix) -> tuple[Tensor, Tensor]:
        results = self._kernels.weigh_streams(x, mix)
        for pair in zip(results, ReferenceKernels().weigh_streams(x, mix), strict=True):
            self._compare("weigh_streams", *pair)
        return results

    def join_streams(self, x: Tensor, outputs: Sequence[Tensor], weights: Tensor) -> None:
        self._add("join_streams", x, outputs, weights)

    def gate_ngrams(self, x: Tensor, projected: Tensor, norms: NgramNorms) -> Tensor:
        expected = ReferenceKernels().gate_ngrams(twin := x.clone(), projected, norms)
        actual = self._kernels.gate_ngrams(x, projected, norms)
        self._compare("gate_ngrams", x, twin)
        return self._compare("gate_ngrams", actual, expected)

    def add_silu(self, x: Tensor, added: Tensor) -> None:
        self._add("add_silu", x, added)

    def route(
        self, x: Tensor, norm: Norm, router: Router, batch: Batch, tokens: Tensor | None = None
    ) -> Routing:
        spare = dataclasses.replace(router, usage=router.usage.clone())
        routings = (
            self._kernels.route(x, norm, router, batch, tokens),
            ReferenceKernels().route(x, norm, spare, batch, tokens),
        )
        zeros = x.new_zeros(len(x), router.mixture.experts)
        self._compare("route", *(zeros.scatter(1, r.experts.long(), r.weights) for r in routings))
        return routings[0]

    def add_feed_forward(
        self, residual: Tensor, block: FeedForward, routing: Routing | None
    ) -> None:
        self._add("add_feed_forward", residual, block, routing)

    def feed_forward(self, x: Tensor, block: FeedForward, routing: Routing | None) -> Tensor:
        expected = reference_of(self._kernels, len(x)).feed_forward(x, block, routing)
        actual = self._kernels.feed_forward(x, block, routing)
        return self._compare("feed_forward", actual, expected)

    def sample(self, logits: Tensor, params: Tensor, slots: Tensor, state: SamplerState) -> Tensor:
        """The error is how far a draw lies outside its token's share of the reference's odds."""
        before = [SamplerState(*(table[slot].clone() for table in state)) for slot in slots]
        tokens = self._kernels.sample(logits, params, slots, state)
        rows = zip(logits, params.tolist(), before, tokens.tolist(), strict=True)
        for row, (*settings, draw), slot, token in rows:
            if row.isfinite().all():  # otherwise an earlier kernel is to blame
                weights = sampling_weights(row, slot, *settings).double()
                self._note("sample", _miss(weights / weights.sum(), token, draw))
        return tokens

    def _add(self, name: str, residual: Tensor, *arguments: Any) -> None:
        before, expected = residual.clone(), residual.clone()
        getattr(reference_of(self._kernels, len(residual)), name)(expected, *arguments)
        getattr(self._kernels, name)(residual, *arguments)
        self._compare(name, residual - before, expected - before)

    def _compare(self, name: str, actual: Tensor, expected: Tensor) -> Tensor:
        """By the relative norm of the difference. A NaN makes it infinite."""
        if expected.isfinite().all() or not self._has_failed:
            error = (actual.double() - expected.double()).norm() / expected.double().norm()
            same = torch.equal(actual, expected)  # all zeros would make it 0 / 0
            self._note(name, 0.0 if same else float(error.nan_to_num(torch.inf)))
        return actual

    @property
    def _has_failed(self) -> bool:
        """After a failure, later operations may get NaNs as input, and are not to blame."""
        return any(error > 1 for error in self.errors.values())

    def _note(self, name: str, error: float) -> None:
        self.errors[name] = max(self.errors[name], error)


def _miss(shares: Tensor, token: int, draw: float) -> float:
    if not (0 <= token < len(shares) and shares[token] > 0):
        return torch.inf
    start = float(shares[:token].sum())
    return max(0.0, start - draw, draw - start - float(shares[token]))


def operation_errors(
    source: WeightSource, kernels: Kernels, tokens: Sequence[int], prompt_tokens: int
) -> dict[str, float]:
    """The tokens after the first `prompt_tokens` are fed one at a time."""
    nbytes = Footprint.of(source.architecture, source.format).weight_bytes
    arenas = Arena(nbytes, getattr(kernels, "torch_device", _CPU)), Arena(0, _CPU)
    decoder = Loader(source, *arenas, 1024).load(len(tokens) + 1, 2, lambda: None)
    lockstep = Lockstep(kernels)
    plan = Plan(len(tokens) + 1, 1, 4096, "bfloat16", 1024)
    engine = Engine(eager_runner(Weights(decoder), plan, lockstep, runs_ahead=True))
    prompt, forced_tokens = tokens[:prompt_tokens], tokens[prompt_tokens:]
    sequence = engine.submit(
        Request(
            prompt,
            len(forced_tokens) + 1,
            FULL_SAMPLING,
            forced_tokens=forced_tokens,
            keep_logits=True,
        )
    )
    while not sequence.ended:  # a logit that is not finite ends it early, and shows in the errors
        engine.step()
    return dict(lockstep.errors)
