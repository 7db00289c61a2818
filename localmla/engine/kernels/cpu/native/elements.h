// The weight formats that the C++ kernels know, as in `formats/format.py` and `formats/blocks.py`.
#pragma once

namespace localmla {

// The form that activations take before they meet weights.
enum class Operand {
  floats,
  groups,         // RoundedGroups
  split_groups,   // RoundedGroups with the even columns first, to meet low and then high nibbles
  summed_groups,  // SummedGroups, for ggml's block types
  paired_groups,  // PairedGroups on plain AVX2, and SummedGroups elsewhere
};
constexpr int OPERAND_KINDS = 5;

// A row has the name, the bits of a code and the operand. The enum, Python's view of it and every
// dispatch are made from these rows, so a row without a codec in `leaves/codecs/` does not compile.
#define FOR_EACH_ELEMENT(ROW) \
  ROW(int4, 4, split_groups)  \
  ROW(int8, 8, groups)        \
  ROW(fp8, 8, floats)         \
  ROW(nf4, 4, floats)         \
  ROW(int3, 3, split_groups)  \
  ROW(int2, 2, split_groups)  \
  ROW(bfloat16, 16, floats)   \
  ROW(float16, 16, floats)    \
  ROW(float32, 32, floats)

// Likewise for ggml's types: a block's weights, its bytes among the codes and among the scales,
// whether a row's scales end with a float32 factor, and the operand.
#define FOR_EACH_BLOCK_TYPE(ROW)                 \
  ROW(q1_0, 128, 16, 2, false, summed_groups)    \
  ROW(q2_0, 64, 16, 2, false, summed_groups)     \
  ROW(q4_0, 32, 16, 2, false, summed_groups)     \
  ROW(q4_1, 32, 16, 4, false, summed_groups)     \
  ROW(q5_0, 32, 16, 6, false, summed_groups)     \
  ROW(q5_1, 32, 16, 8, false, summed_groups)     \
  ROW(q8_0, 32, 32, 2, false, summed_groups)     \
  ROW(q2_k, 256, 64, 20, false, paired_groups)   \
  ROW(q3_k, 256, 96, 14, false, paired_groups)   \
  ROW(q4_k, 256, 128, 16, false, summed_groups)  \
  ROW(q5_k, 256, 160, 16, false, summed_groups)  \
  ROW(q6_k, 256, 192, 18, false, paired_groups)  \
  ROW(iq1_s, 256, 48, 2, false, summed_groups)   \
  ROW(iq1_m, 256, 48, 8, false, paired_groups)   \
  ROW(iq2_xxs, 256, 64, 2, false, paired_groups) \
  ROW(iq2_xs, 256, 64, 10, false, paired_groups) \
  ROW(iq2_s, 256, 64, 18, false, paired_groups)  \
  ROW(iq3_xxs, 256, 96, 2, false, paired_groups) \
  ROW(iq3_s, 256, 104, 6, false, paired_groups)  \
  ROW(iq4_nl, 32, 16, 2, false, summed_groups)   \
  ROW(iq4_xs, 256, 128, 8, false, summed_groups) \
  ROW(tq1_0, 256, 48, 6, false, summed_groups)   \
  ROW(tq2_0, 256, 64, 2, false, summed_groups)   \
  ROW(mxfp4, 32, 16, 1, false, summed_groups)    \
  ROW(nvfp4, 64, 32, 4, true, summed_groups)

// The largest block. Sizes are given for so many columns, which makes them whole bytes.
constexpr int CHUNK_COLUMNS = 256;

struct ElementTraits {
  Operand operand;
  int chunk_code_bytes;
  int block = 0, chunk_scale_bytes = 0;  // for ggml's types
  bool row_factor = false;
};

#define ELEMENT_NAME(name, ...) name,
#define ELEMENT_TRAITS(name, bits, operand) {Operand::operand, CHUNK_COLUMNS * bits / 8},
#define BLOCK_TRAITS(name, weights, codes, scales, row_factor, operand)                          \
  {Operand::operand, CHUNK_COLUMNS / weights * codes, weights, CHUNK_COLUMNS / weights * scales, \
   row_factor},
enum class Element { FOR_EACH_ELEMENT(ELEMENT_NAME) FOR_EACH_BLOCK_TYPE(ELEMENT_NAME) };
constexpr ElementTraits TRAITS[] = {FOR_EACH_ELEMENT(ELEMENT_TRAITS)
                                        FOR_EACH_BLOCK_TYPE(BLOCK_TRAITS)};
#undef ELEMENT_NAME
#undef ELEMENT_TRAITS
#undef BLOCK_TRAITS

}  // namespace localmla
