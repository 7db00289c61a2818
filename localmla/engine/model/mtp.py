"""Multi-token prediction (MTP): one more layer, which guesses the token after the next."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.weights import Norm
from localmla.engine.model.decoder import Decoder, Layer, Spill
from localmla.engine.planning.plan import CHECKED_ROWS, Plan
from localmla.formats.matrix import Matrix
from localmla.platform.allocation import threadless


@dataclass(frozen=True)
class PredictionLayer:
    token_norm: Norm
    state_norm: Norm
    mixer: Matrix  # of both, side by side
    layer: Layer
    final_norm: Norm

    def after(self, decoder: Decoder) -> Decoder:
        """A decoder of this one layer, with the same embedding and head."""
        return dataclasses.replace(decoder, layers=(self.layer,), final_norm=self.final_norm)


class Predictor:
    """At a position it takes the model's last state there, and the token that follows.

    So where sequences part, a shared row of its cache may be another's. That can spoil a guess,
    but never a token.
    """

    def __init__(
        self, weights: PredictionLayer, decoder: Decoder, kernels: Kernels, plan: Plan
    ) -> None:
        self._weights, self._kernels, self._model_norm = weights, kernels, decoder.final_norm
        self.decoder = weights.after(decoder)
        architecture, device = decoder.architecture, decoder.head.codes.device
        self.cache = PagedCache.create(
            architecture.attention.cache, plan.pages, plan.cache_type, device
        )
        # At each slot's latest positions: which one counts shows only once guesses are checked.
        shape = (plan.max_sequences + 1) * CHECKED_ROWS, architecture.hidden
        self._states = torch.zeros(shape, dtype=torch.float32, device=device)

    def follow(
        self, x: Tensor, following: Tensor, batch: Batch, last: Tensor | None = None
    ) -> None:
        """Fills its cache from a step's residual, and keeps the `last` rows' states, or all."""
        states, places = _normalized(x, self._model_norm), _places(batch, 0)
        self._keep(
            *(own if last is None else own.index_select(0, last) for own in (places, states))
        )
        mixed = self._mixed(following, states)
        self._weights.layer.attention(self._kernels, mixed, self.cache, batch)

    def logits(self, following: Tensor, batch: Batch, spill: Spill | None) -> Tensor:
        """For the tokens after `following`. Its own state stands in at the next position."""
        decoder, kernels = self.decoder, self._kernels
        x = self._mixed(following, self._states.index_select(0, _places(batch, 0)))
        decoder.run_layers(kernels, x, batch, [self.cache], [0], lambda own, _: own, spill)
        self._keep(_places(batch, 1), _normalized(x, decoder.final_norm))
        return decoder.logits(kernels, x)

    def _keep(self, places: Tensor, states: Tensor) -> None:
        threadless(self._states)[threadless(places)] = threadless(states)

    def _mixed(self, tokens: Tensor, states: Tensor) -> Tensor:
        weights, embedded = self._weights, self.decoder.embed(self._kernels, tokens.clamp(min=0))
        both = _normalized(embedded, weights.token_norm), _normalized(states, weights.state_norm)
        x = torch.zeros_like(states)
        self._kernels.add_projection(x, torch.cat(both, 1), weights.mixer, 1.0)
        return x


def _places(batch: Batch, ahead: int) -> Tensor:
    return batch.slots * CHECKED_ROWS + (batch.positions + ahead) % CHECKED_ROWS


def _normalized(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
