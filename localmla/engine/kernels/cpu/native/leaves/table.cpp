// Compiled once for each instruction set, with LEAVES defined as its name.
#include "attend.h"
#include "gating.h"

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace localmla {

const Leaves LEAVES = {
    NAME_OF(LEAVES),
    prepare,
    multiply,
    multiply_transposed,
    expand,
    dot,
    normalize,
    GATING_LEAVES::activate,
    GATING_LEAVES::cap,
    exponentiate,
    add_scaled,
    attend,
    GATING_LEAVES::convolve,
    GATING_LEAVES::recur,
};

}  // namespace localmla
