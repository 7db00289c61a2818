// Compiled once for each instruction set, with LEAVES defined as its name.
#include "attend.h"

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace localmla {

const Leaves LEAVES = {
    NAME_OF(LEAVES), prepare,  multiply,     multiply_transposed, expand,
    normalize,       activate, exponentiate, add_scaled,          attend,
};

}  // namespace localmla
