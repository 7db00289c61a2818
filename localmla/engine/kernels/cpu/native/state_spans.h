// A batch as recurrent layers see it.
#pragma once

#include <vector>

#include "gates.h"

namespace localmla {

struct StateSpan {
  int row, count;
  size_t read, write;  // state slots

  // The span's share of rows of the batch, from some column on.
  Rows of(Rows rows, int column = 0) const { return {rows[row] + column, count, rows.stride}; }

  // A task, still without outputs, for `width` channels from `first` on. `taps` has all channels,
  // and `histories` is `[slots, taps - 1, channels]`.
  ConvolutionTask convolution(Rows inputs, Rows taps, float* histories, int first,
                              int width) const {
    const int past = taps.count - 1;
    auto history = [&](size_t slot) {
      return Rows{histories + slot * past * taps.stride + first, past, taps.stride};
    };
    const Rows own_taps{taps.data + first, taps.count, taps.stride};
    return {width, of(inputs, first), own_taps, history(read), history(write)};
  }
};

// A span starts from the slot that its first row reads, which an earlier span may have written.
struct StateBatch {
  std::vector<int> span_sizes;
  const int32_t *reads, *writes;

  std::vector<StateSpan> spans() const {
    std::vector<StateSpan> spans;
    int row = 0;
    for (const int count : span_sizes) {
      spans.push_back({row, count, size_t(reads[row]), size_t(writes[row])});
      row += count;
    }
    return spans;
  }
};

}  // namespace localmla
