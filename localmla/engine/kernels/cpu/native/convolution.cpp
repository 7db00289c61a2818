#include "convolution.h"

namespace localmla {

void convolve(Machine& machine, Rows x, ShortConvolution convolution, float* histories,
              const StateBatch& batch, Rows onto, Rows out) {
  constexpr int PIECE = 256;
  const Rows taps = convolution.taps;
  const int channels = taps.stride, heads = convolution.heads;
  const int step = heads ? channels / heads : PIECE;
  const std::vector<StateSpan> spans = batch.spans();
  machine.for_each(ceil_div(channels, step), [&](int piece) {
    const int first = piece * step, width = smaller(step, channels - first);
    for (const StateSpan& span : spans) {
      ConvolutionTask task = span.convolution(x, taps, histories, first, width);
      task.outputs = span.of(out, first);
      if (onto.data) task.starts = span.of(onto, first);
      if (heads) task.tap_changes = span.of(x, channels + piece * taps.count);
      machine.leaves.convolve(task);
    }
  });
}

}  // namespace localmla
