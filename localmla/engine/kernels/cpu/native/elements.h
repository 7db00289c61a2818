// The weight formats that the C++ kernels know, as in `formats/format.py`.
#pragma once

namespace localmla {

// The form that activations take before they meet weights.
enum class Operand {
  floats,
  groups,        // RoundedGroups
  split_groups,  // RoundedGroups with the even columns first, to meet low and then high nibbles
};
constexpr int OPERAND_KINDS = 3;

// A row has the name, the bits of a code and the operand. The enum, Python's view of it and every
// dispatch are made from these rows, so a row without a codec in `leaves/codecs/` does not compile.
#define FOR_EACH_ELEMENT(ROW) \
  ROW(int4, 4, split_groups)  \
  ROW(int8, 8, groups)        \
  ROW(fp8, 8, floats)         \
  ROW(nf4, 4, floats)         \
  ROW(bfloat16, 16, floats)   \
  ROW(float16, 16, floats)    \
  ROW(float32, 32, floats)

#define ELEMENT_NAME(name, bits, operand) name,
#define ELEMENT_BITS(name, bits, operand) bits,
#define ELEMENT_OPERAND(name, bits, operand) Operand::operand,
enum class Element { FOR_EACH_ELEMENT(ELEMENT_NAME) };
constexpr int CODE_BITS[] = {FOR_EACH_ELEMENT(ELEMENT_BITS)};
constexpr Operand OPERANDS[] = {FOR_EACH_ELEMENT(ELEMENT_OPERAND)};
#undef ELEMENT_NAME
#undef ELEMENT_BITS
#undef ELEMENT_OPERAND

}  // namespace localmla
