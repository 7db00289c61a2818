"""Multi-token prediction (MTP): one more layer, which predicts the token after the next."""

from collections.abc import Sequence

import torch
from torch import Tensor

from localmla.engine.cache.pages import PagedCache
from localmla.engine.cache.state import StateCache
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.interface import Kernels
from localmla.engine.model.decoder import Decoder, Offloader
from localmla.engine.model.mtp import MtpLayer, carried
from localmla.engine.model.residual import Residual
from localmla.engine.planning.plan import MAX_VERIFIED_TOKENS, Plan
from localmla.platform.allocation import threadless


class MtpHead:
    """At a position it takes the model's last hidden state there, and the token that follows.

    So where two sequences part, the last row that they share in its cache is right for only one.
    That can spoil a draft, but never a sampled token.
    """

    def __init__(
        self,
        weights: MtpLayer,
        decoder: Decoder,
        kernels: Kernels,
        caches: Sequence[PagedCache | StateCache],
        offloader: Offloader | None,
        plan: Plan,
    ) -> None:
        self._weights, self._kernels, self._caches = weights, kernels, caches
        self._offloader, self._model = offloader, decoder
        self._decoder = weights.after(decoder)
        # Each slot's latest positions: which one a draft starts from is known only after verifying.
        shape = (plan.padding_slot + 1) * MAX_VERIFIED_TOKENS, len(weights.state_norm.weight)
        self._hidden = torch.zeros(shape, dtype=torch.float32, device=decoder.device)

    def follow(
        self, hidden: Tensor, following: Tensor, batch: Batch, last: Tensor | None = None
    ) -> None:
        """Fills its cache after a step, and keeps the hidden states of the `last` rows, or all."""
        hidden, places = carried(self._model, hidden), _places(batch, 0)
        if last is None:
            self._keep(places, hidden)
        else:
            self._keep(places.index_select(0, last), hidden.index_select(0, last))
        layer, residual = self._weights.layer, self._input(following, hidden)
        layer.enter(self._kernels, residual, self._caches, batch)
        layer.mixer(self._kernels, residual.read(), self._caches, batch)

    def logits(self, following: Tensor, batch: Batch, offloads: bool) -> Tensor:
        """For the tokens after `following`. Its own output stands in for the model's from here."""
        decoder, kernels = self._decoder, self._kernels
        residual = self._input(following, self._hidden.index_select(0, _places(batch, 0)))
        offloader = self._offloader if offloads else None
        decoder.run_layers(
            kernels, residual, batch, self._caches, [0], lambda picks, _: picks, offloader
        )
        x = decoder.end(kernels, residual)
        self._keep(_places(batch, 1), carried(decoder, x))
        return decoder.logits(kernels, x)

    def _keep(self, places: Tensor, hidden: Tensor) -> None:
        threadless(self._hidden)[threadless(places)] = threadless(hidden)

    def _input(self, tokens: Tensor, hidden: Tensor) -> Residual:
        embedded = self._decoder.embed(self._kernels, tokens.clamp(min=0))
        return self._weights.start(self._kernels, embedded, hidden)


def _places(batch: Batch, ahead: int) -> Tensor:
    return batch.slots * MAX_VERIFIED_TOKENS + (batch.positions + ahead) % MAX_VERIFIED_TOKENS
