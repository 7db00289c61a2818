// Slots in RAM for the experts of a model that does not fit there, and the threads that fill them.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "expert_files.h"

namespace localmla {

// Experts are numbered through all layers. Any thread may call any method.
//
// A slot that is held keeps its expert. A GPU reads slots without holding them, so while one
// decodes only its mailbox's server may start reads, and only before it answers.
class RamCache {
 public:
  // Of a slot that takes any expert, but only if no other can, and only while it is held. No GPU
  // reads these, so kernels on the CPU never run out of slots.
  static constexpr int SPARE = -1;

  // Arrays with an entry for each expert, which Python owns.
  struct Tables {
    int64_t* addresses;   // where it lies, or 0
    const float* merits;  // the lowest is evicted first. Below 0 if it is in VRAM too
  };

  // Python's holds are counted apart, so that it can drop them all after an interruption.
  enum class Holder { kernels, python };
  // In a `scan`, such as a prompt's, the layers that are behind will not be needed again soon.
  enum class Access { picks, scan };

  struct Place {
    int64_t address;
    int size_class;
  };

  // `size_classes` has each layer's, and a thread reads into each of the `buffers`. A wait fails
  // after `patience_s` in which no read has ended.
  RamCache(ExpertFiles files, Tables tables, std::vector<Place> places,
           std::vector<int> size_classes, int experts_in_layer,
           const std::vector<uintptr_t>& buffers, int patience_s);
  ~RamCache() { stop(); }
  void stop();
  // Before any read: each slot's address for a GPU, or 0, and a table like `addresses` for those.
  void list_for_device(int64_t* table, const std::vector<int64_t>& addresses);

  // Holds a slot for each of these different experts of one layer, and starts the reads. Those for
  // which no slot is left get -1, but it waits until `least` have one.
  std::vector<int> acquire(const std::vector<int>& experts, Holder holder, Access access,
                           int least);
  // Holds those that have arrived, and starts no read. The others get -1.
  std::vector<int> hold(const std::vector<int>& experts, Holder holder);
  void release(const std::vector<int>& slots, Holder holder);
  void release_all(Holder holder);
  // Starts reads into the slots that can be had at once. `acquire` gives up those of its layer
  // that it does not need.
  void prefetch(const std::vector<int>& experts);
  // Waits until `least` of these held slots are filled, and tells which are. Throws `ReadError`.
  std::vector<bool> wait(const std::vector<int>& slots, int least);
  // Before a short `wait`. In place of sleeping, these threads help to unpack what the disk
  // delivers, until one of the slots is filled or a few milliseconds have passed.
  void help(const std::vector<int>& slots, Pool& threads);

  int64_t address_of(int slot) const { return slots_[slot].place.address; }
  // Tells that the merits have counted another step.
  void age();
  int64_t bytes_read();

  // For Python's threads, which fill the experts that have no runs. The next slot and its expert,
  // or nothing once the cache has stopped.
  std::optional<std::pair<int, int>> next_conversion();
  void finish_conversion(int slot, int64_t bytes, std::string failure);

 private:
  struct Slot {
    Place place;
    int64_t device_address = 0;
    int expert = -1;
    int tasks_left = 0;
    int holds[2] = {};     // by holder
    int64_t used_at = -2;  // a step
    std::string failure;

    bool is_held() const { return holds[0] || holds[1]; }
    bool is_busy() const { return is_held() || tasks_left; }
  };
  struct Task {
    int slot;
    Read read;  // empty for a conversion
  };
  using Lock = std::unique_lock<std::mutex>;

  int layer_of(int expert) const { return expert / experts_in_layer_; }
  void place(const std::vector<int>& experts, Holder holder, Access access, bool takes_spares,
             std::vector<int>& slots);
  float worth(const Slot& slot, int layer, Access access) const;
  std::vector<int> victims(int count, int layer, Access access, bool takes_spares) const;
  void start_reading(int slot, int expert);
  void give_up_prefetches(int layer);
  void list(int expert, int64_t address, int64_t device_address);
  void vacate(Slot& slot);
  void drop_hold(int slot, Holder holder);
  void finish(int slot, int64_t bytes, const std::string& failure);
  void note_progress();
  void await_progress(Lock& lock);
  void read_until_stopped(uint8_t* buffer, Pool& unpackers);

  const ExpertFiles files_;
  const Tables tables_;
  int64_t* device_table_ = nullptr;
  const std::vector<int> size_classes_;
  const int experts_in_layer_, patience_s_;
  std::vector<Slot> slots_;
  std::vector<int> slot_of_;  // by expert, or -1
  std::deque<Task> reads_, conversions_;
  int64_t step_ = 0, bytes_read_ = 0;
  std::atomic<int64_t> events_{0};  // that may end a wait
  bool stopping_ = false;
  std::mutex mutex_;
  std::condition_variable progress_, has_reads_, has_conversions_;
  std::deque<Pool> unpackers_;  // each reader's, with no thread but itself and any that `help`
  std::vector<std::thread> readers_;
};

// One layer's experts in a cache.
struct CachedLayer {
  RamCache* cache;
  int first_expert;
  int resident;  // so many of its first experts are held elsewhere
};

// Keeps in RAM those of some experts that are there, for as long as it lives.
class Holds {
 public:
  Holds(RamCache& cache, const std::vector<int>& experts)
      : cache_(cache), slots_(cache.hold(experts, RamCache::Holder::kernels)) {}
  Holds(const Holds&) = delete;
  ~Holds() { cache_.release(slots_, RamCache::Holder::kernels); }

 private:
  RamCache& cache_;
  const std::vector<int> slots_;
};

// Hands some experts to the CPU's kernels as they arrive, however few the slots are.
class Arrivals {
 public:
  struct Arrival {
    int index;  // in `experts`
    int64_t address;
  };

  // Starts the reads. The `threads` are idle whenever it waits.
  Arrivals(RamCache& cache, std::vector<int> experts, RamCache::Access access, Pool& threads);
  Arrivals(const Arrivals&) = delete;
  ~Arrivals();

  bool are_over() const { return unplaced_.empty() && placed_.empty(); }
  // Those that have come since the last call, which stay where they are until the next. If it
  // `waits`, there is at least one.
  std::vector<Arrival> next(bool waits);

 private:
  void place(int least);

  RamCache& cache_;
  const std::vector<int> experts_;
  const RamCache::Access access_;
  Pool& threads_;
  std::vector<int> unplaced_, placed_;  // indices
  std::vector<int> slots_, in_use_;     // of those that are placed, and of the latest arrivals
};

}  // namespace localmla
