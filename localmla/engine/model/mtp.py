"""Multi-token prediction (MTP): one more layer, which guesses the token after the next."""

import dataclasses
from dataclasses import dataclass

from localmla.engine.kernels.weights import Norm
from localmla.engine.model.decoder import Decoder, Layer
from localmla.formats.matrix import Matrix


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
