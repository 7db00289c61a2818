// Writes rows of the KV cache.
#pragma once

#include "types.h"

namespace localmla {

void store_row(const Cache& cache, size_t row, const float* first, const float* second);

}  // namespace localmla
