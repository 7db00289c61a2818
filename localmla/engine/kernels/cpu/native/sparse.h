// Sparse attention: keys that stand for groups of tokens, a choice among them, and attention to it.
#pragma once

#include "attention_tasks.h"
#include "rope.h"

namespace localmla {

// A cache of one head and one part, in float32 or bfloat16, with a row for each `pool` tokens.
struct PooledCache {
  Cache cache;
  Batch batch;  // with the block table of this cache
  int pool;

  int page_rows() const { return ceil_div(PAGE_TOKENS, pool); }
  // A group's row lies in the page of its last token.
  size_t row_number(const int32_t* pages, int group) const {
    const int last = (group + 1) * pool - 1;
    return size_t(pages[last / PAGE_TOKENS]) * page_rows() + last % PAGE_TOKENS / pool;
  }
  // So many rows from a group's on, which lie in one page.
  Matrix rows(const int32_t* pages, int group, int count) const;
};

struct Compressor {
  Rope rope;
  int first_rotated;
  Norm norm;
  const float* norm_bias;  // with it the norm is a LayerNorm
  const float* gate_bias;  // [pool, gates]; null for a plain mean
  bool overlaps;
  bool norms_inputs;  // and not their mean
};

// `caches` are that of the keys and, if a group has several tokens, one for the rows of `x`.
void compress(Machine& machine, Rows x, const Compressor& compressor,
              const std::vector<PooledCache>& caches);

struct IndexHeads {
  int heads;
  Rope rope;
  int first_rotated;
  Norm query_norm;
};

struct Selection {
  int32_t* keys;  // [tokens, budget], ascending; null if every token sees all keys
  int budget, pool;

  Selection from_row(int row) const {
    return {keys ? keys + size_t(row) * budget : nullptr, budget, pool};
  }
  // Whether the token before `end` has more keys than it may choose.
  bool leaves_out(int end) const { return keys && end / pool > budget; }
};

// `weights` may have no data.
void select_keys(Machine& machine, Rows queries, Rows weights, const IndexHeads& heads,
                 const PooledCache& keys, Selection selection);

// As `attend`, but each token sees only the groups that it has chosen, and the incomplete one.
float* attend_selected(Machine& machine, Scratch& scratch, const AttentionTask& whole, Shape shape,
                       int start, Selection selection, Rows sinks = {});

struct CompressedHeads {
  IndexHeads queries;  // which are normed and rotated as an indexer's are
  int window;
  float scale;
  float* sinks;
};

// `caches` are the window's and that of any entries. The results are rotated back.
void compressed_attention(Machine& machine, Rows queries, const CompressedHeads& heads,
                          const std::vector<PooledCache>& caches, Selection selection, Rows out);

}  // namespace localmla
