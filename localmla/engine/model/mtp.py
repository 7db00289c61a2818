"""Multi-token prediction (MTP): one more layer, which drafts the token after the next."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from localmla.checkpoint.streams import SinkhornStreams
from localmla.engine.kernels.interface import Kernels
from localmla.engine.kernels.weights import Norm
from localmla.engine.model.decoder import Decoder
from localmla.engine.model.layer import Layer
from localmla.engine.model.residual import Residual, Streams
from localmla.engine.model.stream_layer import StreamMix
from localmla.formats.matrix import Matrix


@dataclass(frozen=True)
class MtpLayer:
    token_norm: Norm
    state_norm: Norm
    projection: Matrix  # of the normed embedding and state, side by side
    layer: Layer
    final_norm: Norm
    last_mix: StreamMix | None = None

    def start(self, kernels: Kernels, embedded: Tensor, state: Tensor) -> Residual:
        """From the next token's embedding and a `carried` state.

        Streams are projected one by one. Gated ones are normed together, as in vLLM.
        """
        (count, hidden), streams = embedded.shape, self.layer.spec.streams
        token = _normalized(embedded, self.token_norm)
        if streams:
            token = kernels.repeat(token, streams.count).view(-1, hidden)
        if isinstance(streams, SinkhornStreams):
            state = kernels.normalize_streams(state, self.state_norm, streams.count)
        else:
            state = _normalized(state, self.state_norm)
        x = torch.zeros_like(state := state.view(-1, hidden))
        kernels.add_projection(x, torch.cat((token, state), 1), self.projection, 1.0)
        return Streams(x.view(count, -1), embedded) if streams else Residual(x)

    def after(self, decoder: Decoder) -> Decoder:
        """A decoder of this one layer, with the same embedding and head."""
        architecture = dataclasses.replace(
            decoder.architecture, layers=(self.layer.spec,), visits=(0,)
        )
        return dataclasses.replace(
            decoder,
            architecture=architecture,
            layers=(self.layer,),
            final_norm=self.final_norm,
            last_mix=self.last_mix,
            ngram_table=None,
        )


def carried(decoder: Decoder, x: Tensor) -> Tensor:
    """The state that an MTP layer goes on from: the streams, or the final norm's result."""
    architecture = decoder.architecture
    if architecture.mtp_layer.streams:
        return x
    if streams := architecture.streams:
        x = x.unflatten(1, (streams.count, -1)).mean(1)
    return _normalized(x, decoder.final_norm)


def _normalized(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
