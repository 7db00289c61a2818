#include "feed_forward.h"

#include <tuple>

#include "linear.h"

namespace localmla {
namespace {

// One MLP, with the tokens that it serves.
struct Job {
  Matrix gate_up, down;
  std::vector<int> tokens;
  std::vector<float> weights;
  std::vector<const void*> inputs;
  void** hidden = nullptr;
  Rows outputs{};

  int count() const { return int(tokens.size()); }
};

Matrix placed(Matrix matrix, int64_t address) {
  matrix.codes = reinterpret_cast<const uint8_t*>(address + intptr_t(matrix.codes));
  matrix.scales = reinterpret_cast<const uint16_t*>(address + intptr_t(matrix.scales));
  return matrix;
}

// Adds a job for each MLP that is picked and held here.
void add_jobs(Machine& machine, Scratch& scratch, Rows x, const FeedForward& block,
              const Mlps& mlps, Routing routing, std::vector<Job>& jobs) {
  std::vector<int> job_of(mlps.count, -1);
  void** inputs = nullptr;
  for (int pick = 0; pick < x.count * routing.top_k; ++pick) {
    const int token = pick / routing.top_k, mlp = routing.experts ? routing.experts[pick] : 0;
    if (mlp < 0 || !mlps.addresses[mlp]) continue;
    if (!inputs) inputs = prepare_operands(machine, scratch, x, block.norm, mlps.gate_up);
    if (job_of[mlp] < 0) {
      job_of[mlp] = int(jobs.size());
      const int64_t address = mlps.addresses[mlp];
      jobs.push_back({placed(mlps.gate_up, address), placed(mlps.down, address), {}, {}, {}});
    }
    Job& job = jobs[job_of[mlp]];
    job.tokens.push_back(token);
    job.weights.push_back(block.scale * (routing.weights ? routing.weights[pick] : 1));
    job.inputs.push_back(inputs[token]);
  }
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
    job.outputs = {outputs, job.count(), width};
    outputs += size_t(job.count()) * width;
  }
}

// Calls `task(job, first, count)` over bands of each job's `height(job)` rows. Memory is fastest in
// long runs, so bands start tall, and shrink towards the end for the threads to finish together.
template <class Height, class Task>
void for_bands(Machine& machine, const std::vector<Job>& jobs, Height height, const Task& task) {
  int left = 0;
  for (const Job& job : jobs) left += height(job);
  std::vector<std::tuple<const Job*, int, int>> bands;
  for (const Job& job : jobs) {
    for (int first = 0, count; first < height(job); first += count, left -= count) {
      const int most = smaller(widest_band(job.count()), height(job) - first);
      count = machine.piece_size(left, BAND_STEP, most);
      bands.emplace_back(&job, first, count);
    }
  }
  machine.pool.run(int(bands.size()), [&](int index) {
    const auto [job, first, count] = bands[index];
    task(*job, first, count);
  });
}

void open_gates(Machine& machine, const std::vector<Job>& jobs, Activation activation) {
  const Leaves& leaves = machine.leaves;
  auto width = [](const Job& job) { return job.down.columns; };
  for_bands(machine, jobs, width, [&](const Job& job, int first, int count) {
    Scratch scratch;
    const Rows gate{scratch.take<float>(job.count() * count), job.count(), count};
    const Rows up{scratch.take<float>(job.count() * count), job.count(), count};
    leaves.multiply(job.gate_up.slice(first, count), job.inputs.data(), gate);
    leaves.multiply(job.gate_up.slice(width(job) + first, count), job.inputs.data(), up);
    leaves.activate(activation, gate.data, up.data, job.count() * count);
    for (int i = 0; i < job.count(); ++i) {
      leaves.prepare(job.down.element, gate[i], first, count, job.hidden[i]);
    }
  });
}

void add_outputs(Machine& machine, const std::vector<Job>& jobs, Rows out) {
  auto width = [](const Job& job) { return job.down.rows; };
  for_bands(machine, jobs, width, [&](const Job& job, int first, int count) {
    const Rows band{job.outputs.data + first, job.count(), job.outputs.stride};
    machine.leaves.multiply(job.down.slice(first, count), job.hidden, band);
  });
  // A task owns some tokens for all jobs, so that sums need no lock and keep their order.
  machine.split(out.count, 1, out.count, [&](int first, int count) {
    for (const Job& job : jobs) {
      for (int i = 0; i < job.count(); ++i) {
        if (job.tokens[i] < first || job.tokens[i] >= first + count) continue;
        machine.leaves.add_scaled(job.outputs[i], width(job), job.weights[i], out[job.tokens[i]]);
      }
    }
  });
}

}  // namespace

void add_feed_forward(Machine& machine, Rows out, Rows x, const FeedForward& block,
                      Routing routing) {
  Scratch scratch;
  std::vector<Job> jobs;
  if (block.dense) add_jobs(machine, scratch, x, block, *block.dense, {nullptr, nullptr, 1}, jobs);
  if (block.experts) add_jobs(machine, scratch, x, block, *block.experts, routing, jobs);
  if (jobs.empty()) return;
  allocate_results(scratch, jobs);
  open_gates(machine, jobs, block.activation);
  add_outputs(machine, jobs, out);
}

}  // namespace localmla
