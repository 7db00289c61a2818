// Rows of ggml's blocks, and their unpacking into a form that is the same for all types.
#pragma once

#include "../scratch.h"
#include "codecs/ggml/base.h"

namespace localmla {
namespace {

// Codecs read whole chunks, so from a row that ends inside one they read on into the next rows.
// What they find there meets no activation. The last rows are read from a copy with room after it.
class BlockRows {
 public:
  BlockRows(const Matrix& matrix, Scratch& scratch)
      : BlockRows({matrix.codes, matrix.scales_of(0), matrix.codebook}, matrix.row_bytes(),
                  matrix.block_scale_bytes(), matrix.rows, matrix.columns) {
    const int past_the_end = round_up(columns, CHUNK_COLUMNS) - columns;
    if (!past_the_end) return;
    const int first = larger(0, count - ceil_div(past_the_end, columns));
    auto copy = [&](const uint8_t* from, size_t row_bytes, size_t chunk_bytes) {
      const size_t bytes = (count - first) * row_bytes;
      return static_cast<uint8_t*>(__builtin_memcpy(scratch.zeros<uint8_t>(bytes + chunk_bytes), from, bytes));
    };
    const ElementTraits traits = traits_of(matrix.element);
    copy_.codes = copy((*this)[first].codes, code_bytes_, traits.chunk_code_bytes);
    copy_.scales = copy((*this)[first].scales, scale_bytes_, traits.chunk_scale_bytes);
    in_place_ = first;
  }

  // Rows that are whole chunks, with the given bytes from one to the next.
  BlockRows(Chunk first, size_t code_bytes, size_t scale_bytes, int count, int columns)
      : count(count), columns(columns), first_(first), copy_(first), code_bytes_(code_bytes),
        scale_bytes_(scale_bytes), in_place_(count),
        fetching_(count - int(PREFETCH_BYTES / code_bytes)) {}

  // A row's first chunk.
  SHARED_INLINE Chunk operator[](int row) const {
    const Chunk& from = row < in_place_ ? first_ : copy_;
    if (row >= in_place_) row -= in_place_;
    return {from.codes + row * code_bytes_, from.scales + row * scale_bytes_, from.codebook};
  }

  // How many chunks ahead to fetch. Rows past the last are another thread's, and are left alone.
  template <class C>
  SHARED_INLINE int lead(int row) const {
    return row < fetching_ ? PREFETCH_BYTES / C::CODE_BYTES : 0;
  }

  void fetch_first() const {
    const size_t rows = smaller(count, count - fetching_ + 1);
    for (size_t at = 0; at < rows * scale_bytes_ && at < PREFETCH_BYTES; at += 64) fetch(first_.scales + at);
    for (size_t at = 0; at < rows * code_bytes_ && at < PREFETCH_BYTES; at += 64) fetch(first_.codes + at);
  }

  const int count, columns;

 private:
  Chunk first_, copy_;
  size_t code_bytes_, scale_bytes_;
  int in_place_, fetching_;
};

// Whether the products of a codec's numbers have to be corrected by the sums of the activations.
template <class C>
constexpr bool NEEDS_SUMS = C::LARGEST < 128 || !WHOLE_BYTES_SHED_OFFSET;

// Calls `visit(span, scales)` for each eight spans of a row. An offset is given as minimums.
template <class C, class Visit>
SHARED_INLINE void for_scales(Chunk chunk, int columns, int lead, const Visit& visit) {
  constexpr int SPANS = CHUNK_COLUMNS / C::SPAN;
  for (size_t span = 0; span * C::SPAN < size_t(columns); span += SPANS) {
    fetch(chunk.scales + lead * C::SCALE_BYTES);
#pragma GCC unroll 2
    for (int first = 0; first < SPANS; first += 8) {
      Scales scales = C::scales_of(chunk, first);
      if constexpr (C::OFFSET != MINIMUMS) scales.minimums = scales.scales * float(-C::OFFSET);
      visit(span + first, scales);
    }
    chunk.codes += C::CODE_BYTES, chunk.scales += C::SCALE_BYTES;
  }
}

// Calls `visit(start, column, numbers)` for each vector of a row, where `start` is its chunk's first
// column and `column` counts from there. It stops at the end of a half or a whole chunk.
template <class C, class Visit>
SHARED_INLINE void for_numbers(Chunk chunk, int columns, int lead, const Visit& visit) {
  for (size_t start = 0; start < size_t(columns); start += CHUNK_COLUMNS) {
#pragma GCC unroll 4
    for (int at = 0; at < C::CODE_BYTES; at += 64) fetch(chunk.codes + lead * C::CODE_BYTES + at);
    const C codec{chunk};
#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
#pragma GCC unroll 16
#else  // these leaves would take longest to compile, and are seldom used
#pragma GCC unroll 1
#endif
    for (int column = 0; column < CHUNK_COLUMNS; column += VECTOR_BYTES) {
      const bool may_end = C::BLOCK < CHUNK_COLUMNS && column == CHUNK_COLUMNS / 2;
      if (may_end && start + column >= size_t(columns)) return;
      visit(start, column, codec.unpack(column));
    }
    chunk.codes += C::CODE_BYTES, chunk.scales += C::SCALE_BYTES;
  }
}

// An unpacked row has a byte for each column. After those, each eight spans have their `Scales`.
SHARED_INLINE size_t unpacked_scales_at(int columns) { return round_up(columns, CHUNK_COLUMNS); }
SHARED_INLINE size_t unpacked_bytes(int columns, int span) {
  return unpacked_scales_at(columns) + unpacked_scales_at(columns) / span / 8 * sizeof(Scales);
}

// Unpacks `count` rows from `first` on.
using UnpackRows = void (*)(const BlockRows& rows, int first, int count, uint8_t* out);

template <class C>
[[gnu::flatten]] void unpack_rows(const BlockRows& rows, int first, int count, uint8_t* out) {
  const int columns = rows.columns;
  for (int row = first; row < first + count; ++row, out += unpacked_bytes(columns, C::SPAN)) {
    const Chunk chunk = rows[row];
    const int lead = rows.lead<C>(row);
    auto* scales = reinterpret_cast<Scales*>(out + unpacked_scales_at(columns));
    for_scales<C>(chunk, columns, lead, [&](size_t span, Scales own) { scales[span / 8] = own; });
    for_numbers<C>(chunk, columns, lead, [&](size_t start, int column, Bytes numbers) {
      *reinterpret_cast<Bytes*>(out + start + column) = numbers;
    });
  }
}

// The codec of unpacked rows.
template <int SPAN_COLUMNS, int LARGEST_NUMBER>
struct Unpacked : Chunk {
  static constexpr int SPAN = SPAN_COLUMNS, LARGEST = LARGEST_NUMBER, OFFSET = MINIMUMS;
  static constexpr int BLOCK = ROUNDING_GROUP, CODE_BYTES = CHUNK_COLUMNS;
  static constexpr int SCALE_BYTES = CHUNK_COLUMNS / SPAN / 8 * sizeof(Scales);

  SHARED_INLINE Bytes unpack(int column) const { return load<Bytes>(codes + column); }
  SHARED_INLINE static Scales scales_of(Chunk chunk, int first) {
    return reinterpret_cast<const Scales*>(chunk.scales)[first / 8];
  }
};

}  // namespace
}  // namespace localmla
