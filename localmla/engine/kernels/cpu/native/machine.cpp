#include "machine.h"

#include <cstring>
#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#include <emmintrin.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace localmla {
namespace {

std::vector<const Leaves*> usable_leaves() {
  std::vector<const Leaves*> usable;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
      usable.push_back(&avx512_vnni);
    }
    unsigned eax, ebx, ecx, edx;  // older versions of Clang have no name for AVX-VNNI
    if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 4)
      usable.push_back(&avx_vnni);
    usable.push_back(&avx2);
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.push_back(&neon_dot);
#endif
  usable.push_back(&portable);
  return usable;
}

const Leaves& leaves_named(const std::string& name) {
  for (const Leaves* leaves : usable_leaves()) {
    if (leaves->name == name) return *leaves;
  }
  throw std::invalid_argument("this processor cannot run " + name);
}

// What is only written is not read into the cache first, which saves a third of the traffic.
void copy_past_cache(uint8_t* to, const uint8_t* from, int bytes) {
#if defined(__x86_64__)
  for (int i = 0; i < bytes; i += 16) {
    if (i % 64 == 0) __builtin_prefetch(from + i + 2048, 0, 2);
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + i),
                     _mm_load_si128(reinterpret_cast<const __m128i*>(from + i)));
  }
  _mm_sfence();
#else
  std::memcpy(to, from, bytes);
#endif
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Leaves* leaves : usable_leaves()) names.push_back(leaves->name);
  return names;
}

Machine::Machine(int threads, const std::string& instruction_set)
    : leaves(leaves_named(instruction_set)), pool(threads) {}

void Machine::multiply(const Matrix& matrix, const void* const* operands, Rows out) const {
  if (!token_by_token || out.count <= MOST_STREAMED) return leaves.multiply(matrix, operands, out);
  constexpr size_t CACHED_BYTES = 192 << 10;  // in any L2 cache, for the tokens after the first
  const int height = round_up(int(CACHED_BYTES / matrix.row_bytes()) + 1, 32);
  for (int first = 0; first < matrix.rows; first += height) {
    const Matrix band = matrix.slice(first, smaller(height, matrix.rows - first));
    for (int i = 0; i < out.count; i += MOST_STREAMED) {
      const Rows few{out[i] + first, smaller(MOST_STREAMED, out.count - i), out.stride};
      leaves.multiply(band, operands + i, few);
    }
  }
}

void gather(Machine& machine, uint8_t* out, const std::vector<uintptr_t>& sources, int bytes) {
  constexpr int PIECE = 1 << 20;
  const int pieces = ceil_div(bytes, PIECE);
  machine.pool.run(int(sources.size()) * pieces, [&](int index) {
    const size_t source = index / pieces;
    const int first = index % pieces * PIECE;
    copy_past_cache(out + source * bytes + first,
                    reinterpret_cast<const uint8_t*>(sources[source]) + first,
                    smaller(PIECE, bytes - first));
  });
}

uint64_t read_memory(Machine& machine, const uint64_t* words, size_t count) {
  constexpr size_t PIECE = 1 << 17, LINE = 8, AHEAD = 512;
  std::atomic<uint64_t> total{0};
  machine.pool.run(int((count + PIECE - 1) / PIECE), [&](int piece) {
    const size_t end = std::min(count, (piece + 1) * PIECE);
    uint64_t sum = 0;
    size_t i = piece * PIECE;
    for (; i + LINE <= end; i += LINE) {
      __builtin_prefetch(words + i + AHEAD, 0, 2);
      for (size_t j = 0; j < LINE; ++j) sum += words[i + j];
    }
    for (; i < end; ++i) sum += words[i];
    total += sum;
  });
  return total;
}

}  // namespace localmla
