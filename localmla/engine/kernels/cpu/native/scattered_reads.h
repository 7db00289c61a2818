// Many small reads from anywhere in some files, such as the rows of a table that stays on disk.
#pragma once

#include <cstdint>

namespace localmla {

struct ScatteredReads {
  const int64_t* places;  // [count, descriptor and offset]
  int count, bytes;       // each read has so many
};

// Sends the reads on their way into the page cache, and does not wait for the disk.
void announce_reads(ScatteredReads reads);

// Fills `out` with the reads' bytes, one after the other. False if a file is too short, or fails.
bool read_scattered(ScatteredReads reads, uint8_t* out);

}  // namespace localmla
