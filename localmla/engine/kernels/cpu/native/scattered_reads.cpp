#include "scattered_reads.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <vector>

namespace localmla {
namespace {

bool read_whole(int descriptor, int64_t offset, int bytes, uint8_t* out) {
  while (bytes) {
    const ssize_t count = pread(descriptor, out, bytes, offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    offset += count, out += count, bytes -= count;
  }
  return true;
}

}  // namespace

void announce_reads(ScatteredReads reads) {
  for (int i = 0; i < reads.count; ++i)
    posix_fadvise(reads.places[2 * i], reads.places[2 * i + 1], reads.bytes, POSIX_FADV_WILLNEED);
}

// What the page cache lacks is all asked for before any of it is awaited, so the disk has a queue.
bool read_scattered(ScatteredReads reads, uint8_t* out) {
  std::vector<int> absent;
  for (int i = 0; i < reads.count; ++i) {
    const int64_t* place = reads.places + 2 * i;
    const iovec target{out + size_t(i) * reads.bytes, size_t(reads.bytes)};
    if (preadv2(place[0], &target, 1, place[1], RWF_NOWAIT) == reads.bytes) continue;
    announce_reads({place, 1, reads.bytes});
    absent.push_back(i);
  }
  for (const int i : absent) {
    const int64_t* place = reads.places + 2 * i;
    if (!read_whole(place[0], place[1], reads.bytes, out + size_t(i) * reads.bytes)) return false;
  }
  return true;
}

}  // namespace localmla
