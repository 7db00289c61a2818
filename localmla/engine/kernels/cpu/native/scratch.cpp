#include "scratch.h"

#include <memory>
#include <vector>

namespace localmla {
namespace {

struct alignas(64) Line {
  uint8_t bytes[64];
};

struct Block {
  std::unique_ptr<Line[]> lines;
  size_t count = 0;
};

thread_local std::vector<Block> blocks;
thread_local size_t blocks_in_use = 0;

}  // namespace

Scratch::Scratch() : blocks_in_use_before_(blocks_in_use) {}

Scratch::~Scratch() { blocks_in_use = blocks_in_use_before_; }

void* Scratch::take_bytes(size_t count) {
  if (blocks_in_use == blocks.size()) blocks.emplace_back();
  Block& block = blocks[blocks_in_use++];
  const size_t lines = count / sizeof(Line) + 1;
  if (block.count < lines) {
    block = {};
    block = {std::unique_ptr<Line[]>(new Line[lines]), lines};
  }
  return block.lines.get();
}

}  // namespace localmla
