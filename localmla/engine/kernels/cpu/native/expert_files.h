// Reads experts from a model's files, and brings their bytes into the order that the kernels take.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "pool.h"

namespace localmla {

// Python gets it as a `ModelError`, whose message the user reads.
struct ReadError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

constexpr int64_t BLOCK_BYTES = 4096;  // of a direct read's offset, size and buffer

// An open file, and Python's `FileIdentity` of it.
struct ModelFile {
  int descriptor;
  bool is_direct;
  std::string path, title;  // a path may be any bytes, and messages must be UTF-8
  uint64_t device, inode;
  int64_t bytes, modified_ns;
};

enum class Form { plain, signed_codes, nibbles, blocks };

// How a run of bytes is stored: as units, such as scales or ggml's blocks.
struct Packing {
  Form form;
  int unit_bytes;
  int first_code, code_bytes;  // of a block. Its other bytes are its scales
  // A unit holds a NaN or an infinity if, at one of these offsets, all of the mask's bits are set.
  std::vector<std::pair<int, uint32_t>> faults;
};

// Bytes of a file, and where in an expert's slot they go. Python fills arrays of these.
struct Run {
  int64_t file, offset, bytes, packing;
  int64_t target, scales_target;  // only blocks have a second target
};

// Runs that lie end to end in one file.
using Read = std::vector<Run>;

class ExpertFiles {
 public:
  // Expert `i` has the runs from `starts[i]` to `starts[i + 1]`, in the files' order.
  ExpertFiles(std::vector<ModelFile> files, std::vector<Packing> packings, const Run* runs,
              std::vector<int> starts, int read_bytes);

  // Empty for an expert that has no runs, because only Python can convert its packing.
  std::vector<Read> reads_of(int expert) const;

  // Neither format aligns its tensors to the disk's blocks, so the bytes pass through `buffer`.
  // It is three blocks longer than a read. Each piece of it is unpacked by a task of `unpackers`.
  // Returns the count of bytes.
  int64_t read(const Read& runs, uint8_t* buffer, uint8_t* slot, Pool& unpackers) const;
  // Reads so many experts, from `first` on, into slots that lie end to end.
  void read_experts(int first, int count, uint8_t* slots, int64_t slot_bytes) const;

  // Throws if a file has vanished or changed. What was read before a call that passes is right.
  void check_all() const;

 private:
  Run part_of(Run run, int64_t first, int64_t bytes) const;
  std::vector<Run> pieces_of(const Read& runs) const;

  std::vector<ModelFile> files_;
  std::vector<Packing> packings_;
  std::vector<Run> runs_;
  std::vector<int> starts_;
  int64_t read_bytes_;
};

}  // namespace localmla
