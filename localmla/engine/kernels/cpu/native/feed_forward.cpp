#include "feed_forward.h"

#include <algorithm>
#include <cstring>

#include "linear.h"

namespace localmla {
namespace {

// One MLP, with the tokens that it serves.
struct Job {
  int64_t address;
  Matrix gate_up, down;
  int first_gate;  // the hidden columns before it count as zero
  std::vector<int> tokens;
  std::vector<void*> inputs;
  void** hidden = nullptr;
  Rows outputs{};

  int count() const { return int(tokens.size()); }
};

// A token's row in a job.
struct Pick {
  int job, row;
  float weight;
};

// Adds a job for each MLP that is picked and held here.
void add_jobs(Machine& machine, Scratch& scratch, Rows x, const FeedForward& block,
              const Mlps& mlps, Routing routing, std::vector<Job>& jobs, std::vector<Pick>& picks) {
  std::vector<int> job_of(mlps.count, -1);
  void** inputs = nullptr;
  for (int pick = 0; pick < x.count * routing.top_k; ++pick) {
    const int32_t picked = routing.experts ? routing.experts[pick] : 0;
    const int token = pick / routing.top_k, mlp = expert_of(picked);
    if (mlp < 0 || !mlps.addresses[mlp]) continue;
    if (!inputs && !mlps.gate_up.order) {
      inputs = prepare_operands(machine, scratch, x, block.norm, mlps.gate_up);
    }
    if (job_of[mlp] < 0) {
      job_of[mlp] = int(jobs.size());
      const int64_t address = mlps.addresses[mlp];
      jobs.push_back({address,
                      placed(mlps.gate_up, address),
                      placed(mlps.down, address),
                      columns_elsewhere(picked),
                      {},
                      {}});
    }
    Job& job = jobs[job_of[mlp]];
    const float weight = block.scale * (routing.weights ? routing.weights[pick] : 1);
    picks.push_back({job_of[mlp], job.count(), weight});
    job.tokens.push_back(token);
    if (inputs) job.inputs.push_back(inputs[token]);
  }
}

// An MLP with an order of its own cannot share its inputs with others.
void prepare_own_inputs(Machine& machine, Scratch& scratch, Rows x, Norm norm,
                        std::vector<Job>& jobs) {
  size_t bytes = 0;
  for (const Job& job : jobs) {
    if (job.gate_up.order) bytes += job.count() * operand_bytes(job.gate_up);
  }
  if (!bytes) return;
  uint8_t* memory = scratch.take<uint8_t>(bytes);
  for (Job& job : jobs) {
    for (; job.inputs.size() < job.tokens.size(); memory += operand_bytes(job.gate_up)) {
      job.inputs.push_back(memory);
    }
  }
  machine.for_each(int(jobs.size()), [&](int number) {
    const Job& job = jobs[number];
    for (int i = 0; job.gate_up.order && i < job.count(); ++i) {
      prepare_operand(machine.leaves, x[job.tokens[i]], norm, job.gate_up, job.inputs[i]);
    }
  });
}

void allocate_results(Scratch& scratch, std::vector<Job>& jobs) {
  const int width = jobs[0].down.rows;
  size_t rows = 0, bytes = 0;
  for (const Job& job : jobs) {
    rows += job.count();
    bytes += job.count() * operand_bytes(job.down);
  }
  void** row = scratch.take<void*>(rows);
  uint8_t* memory = scratch.take<uint8_t>(bytes);
  float* outputs = scratch.take<float>(rows * width);
  for (Job& job : jobs) {
    job.hidden = row;
    for (int i = 0; i < job.count(); ++i, memory += operand_bytes(job.down)) *row++ = memory;
    if (job.first_gate) std::memset(job.hidden[0], 0, operand_bytes(job.down));
    job.outputs = {outputs, job.count(), width};
    outputs += size_t(job.count()) * width;
  }
}

// Some of a job's gates, or of its down rows; or some columns of the sum over all jobs.
struct Band {
  Stage stage;
  int job, first, count;
  int thread = -1;  // which has it in its cache
};

int first_row(const Job& job, Stage stage) { return stage == Stage::gates ? job.first_gate : 0; }

size_t row_bytes(const Job& job, Stage stage) {
  return stage == Stage::gates ? 2 * job.gate_up.row_bytes() : job.down.row_bytes();
}

// Those parts of them that the jobs need.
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

// Memory is fastest in long runs, so bands start tall. They shrink as the work runs out that does
// not depend on them, for the threads to finish together. Warm bands come last in their stage, by
// when their own threads should have taken them.
std::vector<Band> cut_bands(const Machine& machine, const std::vector<Job>& jobs,
                            const std::vector<Band>& warm) {
  constexpr size_t SMALLEST_BYTES = 32 << 10;
  const std::vector<Band> cold = cold_stretches(jobs, warm);
  auto bytes = [&](const Band& band) { return band.count * row_bytes(jobs[band.job], band.stage); };
  size_t left = 0;
  for (const Band& stretch : cold) left += bytes(stretch);
  std::vector<Band> bands;
  for (Band rest : cold) {
    const Job& job = jobs[rest.job];
    const size_t waiting = rest.stage == Stage::gates ? bytes(cold.back()) : 0;
    for (int count; rest.count > 0; rest.first += count, rest.count -= count) {
      const size_t share =
          std::max((left - waiting) / (2 * machine.pool.threads()), SMALLEST_BYTES);
      count = round_up(int(share / row_bytes(job, rest.stage)) + 1, BAND_STEP);
      count = std::min({count, widest_band(job.count()), rest.count});
      left -= bytes(bands.emplace_back(Band{rest.stage, rest.job, rest.first, count}));
    }
    if (rest.job + 1 < int(jobs.size())) continue;
    for (const Band& band : warm) {
      if (band.stage == rest.stage) bands.push_back(band);
    }
  }
  const int width = jobs[0].down.rows, step = round_up(ceil_div(width, machine.pool.threads()), 64);
  for (int first = 0; first < width; first += step) {
    bands.push_back({Stage::sum, 0, first, smaller(step, width - first)});
  }
  return bands;
}

// Calls `work` once for each band. A thread takes its warm ones as soon as their stage has come.
template <class Work>
void run_bands(Pool& pool, const std::vector<Band>& bands, const Work& work) {
  struct alignas(64) Claim {
    std::atomic<bool> made{false};
  };
  std::vector<int> warm;
  for (int i = 0; i < int(bands.size()); ++i) {
    if (bands[i].thread >= 0) warm.push_back(i);
  }
  if (warm.empty()) return pool.run(int(bands.size()), [&](int index) { work(bands[index]); });
  std::vector<Claim> claims(bands.size());
  auto attempt = [&](int index) {
    std::atomic<bool>& made = claims[index].made;
    if (bands[index].thread < 0 || (!made && !made.exchange(true))) work(bands[index]);
  };
  pool.run(int(bands.size()), [&](int index) {
    const int thread = Pool::this_thread();
    try {
      for (const int own : warm) {
        if (bands[own].thread == thread && bands[own].stage <= bands[index].stage) attempt(own);
      }
    } catch (...) {
      attempt(index);  // later stages wait for it
      throw;
    }
    attempt(index);
  });
}

void open_gates(const Machine& machine, const Job& job, Activation activation, int first,
                int count) {
  const Leaves& leaves = machine.leaves;
  Scratch scratch;
  const Rows gate{scratch.take<float>(job.count() * count), job.count(), count};
  const Rows up{scratch.take<float>(job.count() * count), job.count(), count};
  machine.multiply(job.gate_up.slice(first, count), job.inputs.data(), gate);
  machine.multiply(job.gate_up.slice(job.down.columns + first, count), job.inputs.data(), up);
  leaves.activate(activation, gate.data, up.data, job.count() * count);
  for (int i = 0; i < job.count(); ++i) {
    leaves.prepare(job.down.element, gate[i], first, count, job.hidden[i]);
  }
}

void multiply_down(const Machine& machine, const Job& job, int first, int count) {
  const Rows band{job.outputs.data + first, job.count(), job.outputs.stride};
  machine.multiply(job.down.slice(first, count), job.hidden, band);
}

// One task owns these columns for all jobs, so that sums need no lock. A token's are in the order
// of its own picks, whichever tokens are beside it.
void add_outputs(const Leaves& leaves, const std::vector<Job>& jobs, const std::vector<Pick>& picks,
                 Rows out, int first, int count) {
  for (const auto [number, row, weight] : picks) {
    const Job& job = jobs[number];
    leaves.add_scaled(job.outputs[row] + first, count, weight, out[job.tokens[row]] + first);
  }
}

}  // namespace

Matrix placed(Matrix matrix, int64_t address) {
  auto place = [address](auto*& part) {
    part = reinterpret_cast<decltype(+part)>(address + intptr_t(part));
  };
  place(matrix.codes);
  place(matrix.scales);
  if (matrix.zeros) place(matrix.zeros);
  if (matrix.order) place(matrix.order);
  return matrix;
}

void add_feed_forward(Machine& machine, Rows out, Rows x, const FeedForward& block,
                      Routing routing) {
  add_warm_feed_forward(machine, out, x, block, routing, {});
}

void add_warm_feed_forward(Machine& machine, Rows out, Rows x, const FeedForward& block,
                           Routing routing, const std::vector<WarmBand>& warm) {
  Scratch scratch;
  std::vector<Job> jobs;
  std::vector<Pick> picks;
  if (block.dense)
    add_jobs(machine, scratch, x, block, *block.dense, {nullptr, nullptr, 1}, jobs, picks);
  if (block.experts) add_jobs(machine, scratch, x, block, *block.experts, routing, jobs, picks);
  if (jobs.empty()) return;
  prepare_own_inputs(machine, scratch, x, block.norm, jobs);
  allocate_results(scratch, jobs);

  const std::vector<Band> bands = cut_bands(machine, jobs, warm_bands(jobs, warm));
  std::vector<Countdown> gates(jobs.size());
  Countdown downs;
  for (const Band& band : bands) {
    if (band.stage != Stage::sum) (band.stage == Stage::gates ? gates[band.job] : downs).add();
  }
  run_bands(machine.pool, bands, [&](const Band& band) {
    const Job& job = jobs[band.job];
    if (band.stage == Stage::gates) {
      gates[band.job].count(
          [&] { open_gates(machine, job, block.activation, band.first, band.count); });
    } else if (band.stage == Stage::down) {
      gates[band.job].wait();
      downs.count([&] { multiply_down(machine, job, band.first, band.count); });
    } else {
      downs.wait();
      add_outputs(machine.leaves, jobs, picks, out, band.first, band.count);
    }
  });
}

}  // namespace localmla
