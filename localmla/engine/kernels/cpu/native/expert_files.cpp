#include "expert_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <system_error>

namespace localmla {
namespace {

constexpr int64_t PIECE_BYTES = 32 * 1024;  // stay in the first-level cache from check to copy

[[noreturn]] void fail(const ModelFile& file, const std::string& problem, const char* advice) {
  throw ReadError("The model's experts are read from " + file.title + ", which " + problem + ". " +
                  advice);
}

[[noreturn]] void fail_with(const ModelFile& file, int error) {
  fail(file, "cannot be read (" + std::generic_category().message(error) + ")",
       "Check the disk, and load the model again.");
}

void check(const ModelFile& file) {
  constexpr const char* ADVICE = "Load the model again.";
  struct stat now;
  if (stat(file.path.c_str(), &now)) {
    if (errno != ENOENT && errno != ENOTDIR) fail_with(file, errno);
    fail(file, "has been deleted or moved", ADVICE);
  }
  if (now.st_dev != file.device || now.st_ino != file.inode)
    fail(file, "has been replaced", ADVICE);
  if (now.st_size < file.bytes) fail(file, "has been cut short", ADVICE);
  const int64_t modified_ns = now.st_mtim.tv_sec * int64_t{1'000'000'000} + now.st_mtim.tv_nsec;
  if (now.st_size != file.bytes || modified_ns != file.modified_ns)
    fail(file, "has been changed", ADVICE);
}

// Reads whole blocks from `start` on, until it has the bytes before `end`.
void read_blocks(const ModelFile& file, int64_t start, int64_t end, uint8_t* buffer) {
  const int64_t bytes = (end - start + BLOCK_BYTES - 1) / BLOCK_BYTES * BLOCK_BYTES;
  for (int64_t done = 0; done < end - start;) {
    const ssize_t count = pread(file.descriptor, buffer + done, bytes - done, start + done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) {
      const int error = count ? errno : EIO;
      check(file);  // which may know the cause
      fail_with(file, error);
    }
    done += count;
  }
  if (!file.is_direct) posix_fadvise(file.descriptor, start, bytes, POSIX_FADV_DONTNEED);
}

template <class Word>
bool any_has_all(const uint8_t* bytes, int64_t count, int64_t stride, Word mask) {
  Word found = 0;
  for (int64_t i = 0; i < count; ++i) {
    Word word;
    std::memcpy(&word, bytes + i * stride, sizeof word);
    found |= (word & mask) == mask;
  }
  return found;
}

bool has_fault(const Packing& packing, const uint8_t* bytes, int64_t units) {
  const int size = packing.unit_bytes;
  return std::any_of(packing.faults.begin(), packing.faults.end(), [&](auto fault) {
    const auto [offset, mask] = fault;
    if (size == 1) return any_has_all<uint8_t>(bytes, units, 1, mask);
    if (size == 2) return any_has_all<uint16_t>(bytes, units, 2, mask);
    return any_has_all<uint32_t>(bytes + offset, units, size, mask);
  });
}

// From 32 codes of which neighbours share a byte, to ggml's order: the first 16 in the low nibbles.
void reorder_nibbles(const uint8_t* __restrict from, uint8_t* __restrict to) {
  for (int i = 0; i < 8; ++i) {
    to[2 * i] = (from[i] & 15) | from[8 + i] << 4;
    to[2 * i + 1] = from[i] >> 4 | (from[8 + i] & 0xf0);
  }
}

// Copies a field of each record, to lie at another stride. A call of `memcpy` for each would take
// longer than the disk.
template <int STEP = 16>
void copy_fields(const uint8_t* from, int from_stride, uint8_t* to, int to_stride, int bytes,
                 int64_t count) {
  if (bytes < STEP) {
    if constexpr (STEP > 1) copy_fields<STEP / 2>(from, from_stride, to, to_stride, bytes, count);
    return;
  }
  for (int64_t i = 0; i < count; ++i, from += from_stride, to += to_stride) {
    for (int at = 0; at + STEP < bytes; at += STEP) std::memcpy(to + at, from + at, STEP);
    std::memcpy(to + bytes - STEP, from + bytes - STEP, STEP);
  }
}

// As `formats/blocks.py` describes.
void deal_blocks(const Packing& packing, const uint8_t* from, int64_t count, uint8_t* codes,
                 uint8_t* scales) {
  const int size = packing.unit_bytes, first = packing.first_code, width = packing.code_bytes;
  const int end = first + width;
  copy_fields(from + first, size, codes, width, width, count);
  copy_fields(from, size, scales, size - width, first, count);
  copy_fields(from + end, size, scales + first, size - width, size - end, count);
}

void unpack(const Packing& packing, const Run& run, const uint8_t* from, uint8_t* slot) {
  uint8_t* to = slot + run.target;
  const int64_t bytes = run.bytes;
  switch (packing.form) {
    case Form::plain: std::memcpy(to, from, bytes); break;
    case Form::signed_codes:
      std::transform(from, from + bytes, to, [](uint8_t code) { return code ^ 128; });
      break;
    case Form::nibbles:
      for (int64_t at = 0; at < bytes; at += 16) reorder_nibbles(from + at, to + at);
      break;
    case Form::blocks:
      deal_blocks(packing, from, bytes / packing.unit_bytes, to, slot + run.scales_target);
  }
}

}  // namespace

ExpertFiles::ExpertFiles(std::vector<ModelFile> files, std::vector<Packing> packings,
                         const Run* runs, std::vector<int> starts, int read_bytes)
    : files_(std::move(files)),
      packings_(std::move(packings)),
      runs_(runs, runs + starts.back()),
      starts_(std::move(starts)),
      read_bytes_(read_bytes) {}

std::vector<Read> ExpertFiles::reads_of(int expert) const {
  std::vector<Read> reads;
  Run last{-1};
  int64_t room = 0;  // in the last read
  for (int i = starts_[expert]; i < starts_[expert + 1]; ++i) {
    const Run& run = runs_[i];
    const int64_t unit = packings_[run.packing].unit_bytes;
    if (run.file != last.file || run.offset != last.offset + last.bytes) room = 0;
    for (int64_t done = 0; done < run.bytes;) {
      if (room < unit) reads.emplace_back(), room = read_bytes_;
      const int64_t bytes = std::min(run.bytes - done, room / unit * unit);
      reads.back().push_back(part_of(run, done, bytes));
      done += bytes, room -= bytes;
    }
    last = run;
  }
  return reads;
}

Run ExpertFiles::part_of(Run run, int64_t first, int64_t bytes) const {
  const Packing& packing = packings_[run.packing];
  const int64_t codes =
      packing.form == Form::blocks ? first / packing.unit_bytes * packing.code_bytes : first;
  run.offset += first, run.bytes = bytes;
  run.target += codes, run.scales_target += first - codes;
  return run;
}

std::vector<Run> ExpertFiles::pieces_of(const Read& runs) const {
  std::vector<Run> pieces;
  for (const Run& run : runs) {
    const int64_t most = PIECE_BYTES - PIECE_BYTES % packings_[run.packing].unit_bytes;
    for (int64_t done = 0; done < run.bytes; done += most)
      pieces.push_back(part_of(run, done, std::min(most, run.bytes - done)));
  }
  return pieces;
}

int64_t ExpertFiles::read(const Read& runs, uint8_t* buffer, uint8_t* slot, Pool& unpackers) const {
  const ModelFile& file = files_[runs[0].file];
  const int64_t start = runs[0].offset / BLOCK_BYTES * BLOCK_BYTES;
  const int64_t end = runs.back().offset + runs.back().bytes;
  read_blocks(file, start, end, buffer);
  check(file);
  const std::vector<Run> pieces = pieces_of(runs);
  unpackers.run(int(pieces.size()), [&](int number) {
    const Run& run = pieces[number];
    const Packing& packing = packings_[run.packing];
    const uint8_t* bytes = buffer + (run.offset - start);
    if (has_fault(packing, bytes, run.bytes / packing.unit_bytes))
      fail(file, "holds a NaN or infinite number", "It is damaged: download the model again.");
    unpack(packing, run, bytes, slot);
  });
  return end - runs[0].offset;
}

void ExpertFiles::read_experts(int first, int count, uint8_t* slots, int64_t slot_bytes) const {
  const std::unique_ptr<uint8_t[]> buffer(new uint8_t[read_bytes_ + 3 * BLOCK_BYTES]);
  Pool alone(1);
  for (int i = 0; i < count; ++i) {
    for (const Read& runs : reads_of(first + i))
      read(runs, buffer.get(), slots + i * slot_bytes, alone);
  }
}

void ExpertFiles::check_all() const { std::for_each(files_.begin(), files_.end(), check); }

}  // namespace localmla
