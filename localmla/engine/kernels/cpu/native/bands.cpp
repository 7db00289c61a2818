#include "bands.h"

#include <algorithm>

#include "linear.h"

namespace localmla {
namespace {

int first_row(const Job& job, Stage stage) { return stage == Stage::gates ? job.first_gate : 0; }

size_t row_bytes(const Job& job, Stage stage) {
  return stage == Stage::gates ? gate_up_bytes(job.gate, job.up) : job.down.row_bytes();
}

// The parts of the prefetched rows that the jobs need.
std::vector<Band> warm_bands(const std::vector<Job>& jobs, const std::vector<WarmBand>& warm) {
  std::vector<Band> bands;
  for (const WarmBand& band : warm) {
    for (int number = 0; number < int(jobs.size()); ++number) {
      const int first = larger(band.first, first_row(jobs[number], band.stage));
      const int count = band.first + band.count - first;
      if (jobs[number].address == band.address && count > 0) {
        bands.push_back({band.stage, number, first, count, band.thread});
      }
    }
  }
  return bands;
}

// For each stage and job, the rows before the warm ones.
std::vector<Band> cold_stretches(const std::vector<Job>& jobs, const std::vector<Band>& warm) {
  std::vector<Band> stretches;
  for (const Stage stage : {Stage::gates, Stage::down}) {
    for (int number = 0; number < int(jobs.size()); ++number) {
      const int first = first_row(jobs[number], stage);
      stretches.push_back({stage, number, first, height_of(jobs[number].down, stage) - first});
    }
  }
  for (const Band& band : warm) {
    stretches[int(band.stage) * jobs.size() + band.job].count -= band.count;
  }
  return stretches;
}

}  // namespace

// Memory is fastest in long runs, so bands start tall. They shrink as the work runs out that does
// not depend on them, for the threads to finish together. Warm bands come last in their stage, by
// when the threads that prefetched them should have taken them.
std::vector<Band> cut_bands(const std::vector<Job>& jobs, const std::vector<WarmBand>& fetched,
                            int threads) {
  constexpr size_t SMALLEST_BYTES = 32 << 10;
  const std::vector<Band> warm = warm_bands(jobs, fetched), cold = cold_stretches(jobs, warm);
  auto bytes = [&](const Band& band) { return band.count * row_bytes(jobs[band.job], band.stage); };
  size_t left = 0;
  for (const Band& stretch : cold) left += bytes(stretch);
  std::vector<Band> bands;
  for (Band rest : cold) {
    const Job& job = jobs[rest.job];
    const size_t waiting = rest.stage == Stage::gates ? bytes(cold.back()) : 0;
    for (int count; rest.count > 0; rest.first += count, rest.count -= count) {
      const size_t share = std::max((left - waiting) / (2 * threads), SMALLEST_BYTES);
      count = round_up(int(share / row_bytes(job, rest.stage)) + 1, BAND_STEP);
      count = std::min({count, widest_band(job.count()), rest.count});
      left -= bytes(bands.emplace_back(Band{rest.stage, rest.job, rest.first, count}));
    }
    if (rest.job + 1 < int(jobs.size())) continue;
    for (const Band& band : warm) {
      if (band.stage == rest.stage) bands.push_back(band);
    }
  }
  const int width = jobs[0].down.rows, step = round_up(ceil_div(width, threads), 64);
  for (int first = 0; first < width; first += step) {
    bands.push_back({Stage::sum, 0, first, smaller(step, width - first)});
  }
  return bands;
}

}  // namespace localmla
