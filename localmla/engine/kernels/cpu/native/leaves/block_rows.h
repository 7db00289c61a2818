// Rows of ggml's blocks, a chunk at a time.
#pragma once

#include <new>

#include "../scratch.h"
#include "byte_products.h"
#include "codecs/ggml/base.h"

namespace localmla {
namespace {

constexpr size_t LARGEST_CODEC_BYTES = 320;  // of a BlockCodec with its members

// Codecs read whole chunks, so from a row that ends inside one they read on into the next rows.
// What they find there meets no activation. The last rows are read from a copy with room after it.
class BlockRows {
 public:
  BlockRows(const Matrix& matrix, Scratch& scratch)
      : count(matrix.rows),
        columns(matrix.columns),
        chunks(ceil_div(columns, CHUNK_COLUMNS)),
        first_{matrix.codes, matrix.scales_of(0), matrix.codebook},
        copy_(first_),
        code_bytes_(matrix.row_bytes()),
        scale_bytes_(matrix.block_scale_bytes()),
        in_place_(larger(0, count - ceil_div(chunks * CHUNK_COLUMNS - columns, columns))),
        fetching_(count - int(PREFETCH_BYTES / code_bytes_)),
        codecs_(scratch.take<uint8_t>(2 * LARGEST_CODEC_BYTES)) {
    if (in_place_ == count) return;
    auto copy = [&](const uint8_t* rows, size_t row_bytes, size_t chunk_bytes) {
      const size_t bytes = (count - in_place_) * row_bytes;
      uint8_t* room = scratch.zeros<uint8_t>(bytes + chunk_bytes);
      __builtin_memcpy(room, rows + in_place_ * row_bytes, bytes);
      return room;
    };
    const ElementTraits traits = traits_of(matrix.element);
    copy_.codes = copy(first_.codes, code_bytes_, traits.chunk_code_bytes);
    copy_.scales = copy(first_.scales, scale_bytes_, traits.chunk_scale_bytes);
  }

  // What a RowReader would have fetched, had there been rows before the first.
  void fetch_first() const {
    const size_t rows = smaller(count, count - fetching_ + 1);
    auto fetch_start = [](const uint8_t* from, size_t bytes) {
      for (size_t at = 0; at < bytes && at < PREFETCH_BYTES; at += 64) fetch(from + at);
    };
    fetch_start(first_.scales, rows * scale_bytes_);
    fetch_start(first_.codes, rows * code_bytes_);
  }

  const int count, columns, chunks;

 private:
  template <class C>
  friend class RowReader;

  Chunk first_, copy_;
  const size_t code_bytes_, scale_bytes_;
  const int in_place_, fetching_;
  uint8_t* const codecs_;  // room for two
};

// Goes through rows, and makes a codec `C` for each chunk.
template <class C>
class RowReader {
 public:
  SHARED_INLINE RowReader(const BlockRows& rows, int row)
      : rows_(rows),
        row_(row),
        start_(row < rows.in_place_ ? rows.first_ : rows.copy_),
        codec_(reinterpret_cast<C*>(rows.codecs_)),
        next_codec_(codec_ + 1) {
    static_assert(sizeof(C) <= LARGEST_CODEC_BYTES);
    const int skipped = row < rows.in_place_ ? row : row - rows.in_place_;
    start_.codes += skipped * rows.code_bytes_, start_.scales += skipped * rows.scale_bytes_;
    if constexpr (C::MADE_AHEAD) new (codec_) C{start_};
  }

  // Calls `visit(number, codec)` for each chunk of the next row. Nothing is fetched past the last
  // row: what follows it is another thread's, and would cross the bus twice.
  template <class Visit>
  SHARED_INLINE void read_row(const Visit& visit) {
    const size_t lead = row_ < rows_.fetching_ ? PREFETCH_BYTES / C::CODE_BYTES : 0;
    Chunk chunk = start_;
    int number = 0;
    do {
      fetch(chunk.scales + lead * C::SCALE_BYTES);
      for (int at = 0; at < C::CODE_BYTES; at += 64) fetch(chunk.codes + lead * C::CODE_BYTES + at);
      const Chunk next{chunk.codes + C::CODE_BYTES, chunk.scales + C::SCALE_BYTES, chunk.codebook};
      if constexpr (C::MADE_AHEAD) {
        static_assert(C::BLOCK == CHUNK_COLUMNS, "or a row would not start with the next chunk");
        if (next.codes < rows_.first_.codes + rows_.count * rows_.code_bytes_)
          new (next_codec_) C{next};
        visit(number, *codec_);
        std::swap(codec_, next_codec_);
      } else {
        visit(number, C{chunk});
      }
      chunk = next;
    } while (++number < rows_.chunks);
    start_.codes += rows_.code_bytes_, start_.scales += rows_.scale_bytes_;
    if (++row_ == rows_.in_place_ && C::BLOCK < CHUNK_COLUMNS) {
      start_.codes = rows_.copy_.codes, start_.scales = rows_.copy_.scales;
    }
  }

 private:
  const BlockRows rows_;
  int row_;
  Chunk start_;
  C *codec_, *next_codec_;
};

// Calls `visit(i)` for each `i` below COUNT, in straight code, so that a codec's shifts and places
// are constants. The portable leaves keep their loop: they take longest to compile, and seldom run.
template <int COUNT, class Visit>
SHARED_INLINE void unrolled(const Visit& visit) {
#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
#pragma GCC unroll 16
#else
#pragma GCC unroll 1
#endif
  for (int i = 0; i < COUNT; ++i) visit(i);
}

// A chunk in a form that is the same for all types. An offset is given as minimums too.
template <int SPAN>
struct UnpackedChunk {
  Bytes numbers[CHUNK_VECTORS];
  Scales eights[CHUNK_COLUMNS / SPAN / 8];
};

// Unpacks `count` rows from `first` on.
template <int SPAN>
using UnpackRows = void (*)(const BlockRows& rows, int first, int count, UnpackedChunk<SPAN>* out);

template <class C>
[[gnu::flatten]] void unpack_rows(const BlockRows& rows, int first, int count,
                                  UnpackedChunk<C::SPAN>* __restrict out) {
  RowReader<C> reader(rows, first);
  for (int row = 0; row < count; ++row) {
    reader.read_row([&](int, const C& codec) {
      unrolled<CHUNK_VECTORS>(
          [&](int i) { out->numbers[i] = offset_levels(codec, i * VECTOR_BYTES); });
      unrolled<CHUNK_COLUMNS / C::SPAN / 8>([&](int i) {
        Scales& eight = out->eights[i] = codec.scales_of(8 * i);
        if constexpr (C::DIVISOR > 1) eight.scales *= C::DIVISOR;
        if constexpr (C::OFFSET != MINIMUMS) eight.minimums = eight.scales * float(-C::OFFSET);
      });
      ++out;
    });
  }
}

// Whether the products of numbers up to `largest` need correcting by the sums of the activations.
constexpr bool needs_sums(int largest) { return largest < 128 || !WHOLE_BYTES_SHED_OFFSET; }

template <int LARGEST>
using ProductsUpTo = Products < LARGEST<128 ? 4 : 8>;

}  // namespace
}  // namespace localmla
