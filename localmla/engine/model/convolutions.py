"""Short convolutions as plain taps. Inkling's have their input and their divisor folded in."""

from torch import Tensor

from localmla.engine.kernels.weights import ShortConvolution


def fixed_convolution(weight: Tensor) -> ShortConvolution:
    """From `[channels, 1, taps]`."""
    taps = weight[:, 0].T.contiguous()
    taps[-1] += 1
    return ShortConvolution(taps * (len(taps) + 1) ** -0.5)


def dilated_convolution(weight: Tensor, dilation: int) -> ShortConvolution:
    """From `[channels, 1, taps]`. The taps between its own are 0."""
    channels, _, count = weight.shape
    taps = weight.new_zeros((count - 1) * dilation + 1, channels)
    taps[::dilation] = weight[:, 0].T
    return ShortConvolution(taps)


def varying_convolution(fixed: Tensor, projection: Tensor) -> tuple[ShortConvolution, Tensor]:
    """With the rows that give a token's own taps. Both are stored in the order of their lag."""
    count = len(fixed)
    taps, scale = fixed.flip(0), (2 * count + 1) ** -0.5
    taps[-1] += 1
    rows = projection.unflatten(0, (-1, count)).flip(1)
    return ShortConvolution(taps * scale, heads=len(rows)), rows.flatten(0, 1) * scale
