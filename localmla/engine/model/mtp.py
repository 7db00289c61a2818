"""Multi-token prediction (MTP): one more layer, which drafts the token after the next."""

import dataclasses
from dataclasses import dataclass

from localmla.engine.kernels.weights import Norm
from localmla.engine.model.decoder import Decoder
from localmla.engine.model.layer import Layer
from localmla.formats.matrix import Matrix


@dataclass(frozen=True)
class MtpLayer:
    token_norm: Norm
    state_norm: Norm
    projection: Matrix  # of the normed embedding and state, side by side
    layer: Layer
    final_norm: Norm

    def after(self, decoder: Decoder) -> Decoder:
        """A decoder of this one layer, with the same embedding and head."""
        architecture = dataclasses.replace(
            decoder.architecture, layers=(self.layer.spec,), visits=(0,)
        )
        return dataclasses.replace(
            decoder, architecture=architecture, layers=(self.layer,), final_norm=self.final_norm
        )
