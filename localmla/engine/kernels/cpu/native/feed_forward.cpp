#include "feed_forward.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "linear.h"

namespace localmla {
namespace {

// A token's row in a job.
struct Pick {
  int job, row;
  float weight;
};

// The normalised input in each form that some matrix needs, made once and shared by all MLPs.
class SharedInputs {
 public:
  SharedInputs(Machine& machine, Scratch& scratch, Rows x, Norm norm)
      : machine_(machine), scratch_(scratch), x_(x), norm_(norm) {}

  Norm norm() const { return norm_; }

  // Null for a matrix with a column order: `prepare_permuted_inputs` makes those operands.
  void* operand(const Matrix& matrix, int token) {
    if (matrix.order) return nullptr;
    void**& operands = by_kind_[int(operand_of(matrix.element))];
    if (!operands) operands = prepare_operands(machine_, scratch_, x_, norm_, matrix);
    return operands[token];
  }

 private:
  Machine& machine_;
  Scratch& scratch_;
  const Rows x_;
  const Norm norm_;
  void** by_kind_[OPERAND_KINDS] = {};
};

bool share_inputs(const Matrix& gate, const Matrix& up) {
  return operand_of(gate.element) == operand_of(up.element) && gate.order == up.order;
}

Job job_for(const Mlps& mlps, int mlp, int first_gate, Norm norm, Rows out) {
  const int64_t at = mlps.cached ? 0 : mlps.addresses[mlp];
  const auto& [gate, up, down] = mlps.layout_of(mlp);
  Job job{mlp, at, placed(gate, at), placed(up, at), placed(down, at), first_gate, norm, out};
  if (!mlps.gate_up_biases) return job;
  job.gate_up_bias = mlps.gate_up_biases + size_t(mlp) * 2 * down.columns;
  // Of an expert that is shared with a GPU, the side with the first column adds this.
  if (first_gate == 0) job.down_bias = mlps.down_biases + size_t(mlp) * down.rows;
  return job;
}

// Each token's weight of the dense MLP, or null if all are 1.
float* dense_weights(Machine& machine, Scratch& scratch, Rows x, const FeedForward& block) {
  if (!block.dense_gate) return nullptr;
  float* weights = scratch.take<float>(x.count);
  project(machine, x, *block.dense_gate, block.dense_norm, {weights, x.count, 1});
  for (int i = 0; i < x.count; ++i) weights[i] = 1 / (1 + std::exp(-weights[i]));
  return weights;
}

// Adds a job for each MLP that is picked and held here.
void add_jobs(SharedInputs& inputs, Rows out, float scale, const Mlps& mlps, Routing routing,
              std::vector<Job>& jobs, std::vector<Pick>& picks) {
  std::vector<int> job_of(mlps.count, -1);
  for (int pick = 0; pick < out.count * routing.top_k; ++pick) {
    const int32_t picked = routing.experts ? routing.experts[pick] : 0;
    const int token = pick / routing.top_k, mlp = expert_of(picked);
    if (mlp < 0 || !mlps.has(mlp)) continue;
    if (job_of[mlp] < 0) {
      job_of[mlp] = int(jobs.size());
      jobs.push_back(job_for(mlps, mlp, columns_elsewhere(picked), inputs.norm(), out));
    }
    Job& job = jobs[job_of[mlp]];
    const float weight = scale * (routing.weights ? routing.weights[pick] : 1);
    picks.push_back({job_of[mlp], job.count(), weight});
    job.tokens.push_back(token);
    job.gate_inputs.push_back(inputs.operand(job.gate, token));
    if (!share_inputs(job.gate, job.up)) job.up_inputs.push_back(inputs.operand(job.up, token));
  }
}

// A matrix with a column order needs operands of its own, in that order.
void prepare_permuted_inputs(Machine& machine, Scratch& scratch, Rows x, std::vector<Job>& jobs) {
  struct Task {
    const Matrix& matrix;
    const Job& job;
    std::vector<void*>& operands;
  };
  std::vector<Task> tasks;
  for (Job& job : jobs) {
    if (job.gate.order) tasks.push_back({job.gate, job, job.gate_inputs});
    if (job.up.order && !job.up_inputs.empty()) tasks.push_back({job.up, job, job.up_inputs});
  }
  if (tasks.empty()) return;
  size_t bytes = 0;
  for (const Task& task : tasks) bytes += task.job.count() * operand_bytes(task.matrix);
  uint8_t* memory = scratch.take<uint8_t>(bytes);
  for (const Task& task : tasks) {
    for (void*& operand : task.operands) {
      operand = memory;
      memory += operand_bytes(task.matrix);
    }
  }
  machine.for_each(int(tasks.size()), [&](int number) {
    const auto& [matrix, job, operands] = tasks[number];
    for (int i = 0; i < job.count(); ++i) {
      prepare_operand(machine.leaves, x[job.tokens[i]], job.norm, matrix, operands[i]);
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

void add_to_each(const Leaves& leaves, const float* bias, int width, Rows rows) {
  for (int i = 0; i < rows.count; ++i) leaves.add_scaled(bias, width, 1, rows[i]);
}

void open_gates(const Machine& machine, const Job& job, Activation activation, int first,
                int count) {
  const Leaves& leaves = machine.leaves;
  Scratch scratch;
  const Rows gate{scratch.take<float>(job.count() * count), job.count(), count};
  const Rows up{scratch.take<float>(job.count() * count), job.count(), count};
  const std::vector<void*>& up_inputs = job.up_inputs.empty() ? job.gate_inputs : job.up_inputs;
  if (job.gate.rows) machine.multiply(job.gate.slice(first, count), job.gate_inputs.data(), gate);
  machine.multiply(job.up.slice(first, count), up_inputs.data(), up);
  if (job.gate_up_bias) {
    add_to_each(leaves, job.gate_up_bias + first, count, gate);
    add_to_each(leaves, job.gate_up_bias + job.down.columns + first, count, up);
  }
  leaves.activate(activation, job.gate.rows ? gate.data : up.data, up.data, job.count() * count,
                  gate.data);
  for (int i = 0; i < job.count(); ++i) {
    leaves.prepare(job.down.element, gate[i], first, count, job.hidden[i]);
  }
}

void multiply_down(const Machine& machine, const Job& job, int first, int count) {
  const Rows band{job.outputs.data + first, job.count(), job.outputs.stride};
  machine.multiply(job.down.slice(first, count), job.hidden, band);
  if (job.down_bias) add_to_each(machine.leaves, job.down_bias + first, count, band);
}

// One task has these columns for all jobs, so the sums need no lock. A token's outputs are added in
// the order of its picks, so its result does not depend on the other tokens in the batch.
void add_outputs(const Leaves& leaves, const std::vector<Job>& jobs, const std::vector<Pick>& picks,
                 int first, int count) {
  for (size_t i = 0; i < picks.size(); ++i) {
    const Pick next = picks[std::min(i + 1, picks.size() - 1)];  // its row may lie anywhere
    const float* soon = jobs[next.job].outputs[next.row] + first;
    for (int at = 0; at < count; at += LINE_FLOATS) __builtin_prefetch(soon + at);
    const auto [number, row, weight] = picks[i];
    const Job& job = jobs[number];
    leaves.add_scaled(job.outputs[row] + first, count, weight, job.out[job.tokens[row]] + first);
  }
}

// If the jobs are the last of their layer, `sum(first, count)` follows for the output's columns.
template <class Sum>
void run_jobs(Machine& machine, Activation activation, const std::vector<Job>& jobs,
              const std::vector<WarmBand>& warm, bool are_last, const Sum& sum) {
  std::vector<Band> bands = cut_bands(jobs, warm, machine.pool.threads());
  while (!are_last && bands.back().stage == Stage::sum) bands.pop_back();
  std::vector<Countdown> gates(jobs.size());
  Countdown downs;
  for (const Band& band : bands) {
    if (band.stage != Stage::sum) (band.stage == Stage::gates ? gates[band.job] : downs).add();
  }
  run_bands(machine.pool, bands, [&](const Band& band) {
    const Job& job = jobs[band.job];
    if (band.stage == Stage::gates) {
      gates[band.job].count([&] { open_gates(machine, job, activation, band.first, band.count); });
    } else if (band.stage == Stage::down) {
      gates[band.job].wait();
      downs.count([&] { multiply_down(machine, job, band.first, band.count); });
    } else {
      downs.wait();
      sum(band.first, band.count);
    }
  });
}

// Calls `run(wave, is_last)` for the jobs whose weights are in RAM, while the disk reads the
// others. Only the sum depends on an order, so the result is the same whichever come first.
template <class Run>
void run_as_they_arrive(Pool& pool, const Mlps& experts, const std::vector<Job>& jobs, int picks,
                        const std::function<void()>& after_requests, const Run& run) {
  std::vector<Job> wave, awaited;
  for (const Job& job : jobs) (job.address ? wave : awaited).push_back(job);
  std::sort(awaited.begin(), awaited.end(), [](auto& a, auto& b) { return a.mlp < b.mlp; });
  std::vector<int> numbers;
  for (const Job& job : awaited) numbers.push_back(experts.cached->first_expert + job.mlp);
  // A step that picks so many of the experts would push out those of its own later layers.
  const auto access = 2 * picks > experts.count ? RamCache::Access::scan : RamCache::Access::picks;
  Arrivals arrivals(*experts.cached->cache, numbers, access, pool);
  after_requests();
  do {
    for (const auto [index, address] : arrivals.next(wave.empty())) {
      Job& job = wave.emplace_back(std::move(awaited[index]));
      job.address = address;
      for (Matrix* matrix : {&job.gate, &job.up, &job.down}) *matrix = placed(*matrix, address);
    }
    run(wave, arrivals.are_over());
    wave.clear();
  } while (!arrivals.are_over());
}

void add_mlps(
    Machine& machine, Rows dense_out, Rows experts_out, Rows x, const FeedForward& block,
    Routing routing, const std::vector<WarmBand>& warm = {},
    const std::function<void()>& after_requests = [] {}) {
  Scratch scratch;
  std::vector<Job> jobs;
  std::vector<Pick> picks;
  SharedInputs inputs(machine, scratch, x, block.norm);
  if (block.dense) {
    SharedInputs own(machine, scratch, x, block.dense_norm);
    const bool shares = block.dense_norm.weight == block.norm.weight;
    const Routing unrouted{nullptr, dense_weights(machine, scratch, x, block), 1};
    add_jobs(shares ? inputs : own, dense_out, block.scale, *block.dense, unrouted, jobs, picks);
  }
  if (block.experts)
    add_jobs(inputs, experts_out, block.scale, *block.experts, routing, jobs, picks);
  if (jobs.empty()) return after_requests();
  allocate_results(scratch, jobs);
  auto run = [&](std::vector<Job>& wave, bool is_last) {
    prepare_permuted_inputs(machine, scratch, x, wave);
    run_jobs(machine, block.activation, wave, warm, is_last,
             [&](int first, int count) { add_outputs(machine.leaves, jobs, picks, first, count); });
  };
  if (!block.experts || !block.experts->cached) return run(jobs, true);
  run_as_they_arrive(machine.pool, *block.experts, jobs, x.count * routing.top_k,
                     after_requests, run);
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
  add_mlps(machine, out, out, x, block, routing);
}

void feed_forward(Machine& machine, Rows dense_out, Rows experts_out, Rows x, int width,
                  const FeedForward& block, Routing routing) {
  machine.for_each(x.count, [&](int token) {
    for (const Rows& out : {dense_out, experts_out}) std::fill_n(out[token], width, 0.0f);
  });
  add_mlps(machine, dense_out, experts_out, x, block, routing);
}

void add_warm_feed_forward(Machine& machine, Rows out, Rows x, const FeedForward& block,
                           Routing routing, const std::vector<WarmBand>& warm,
                           const std::function<void()>& after_requests) {
  add_mlps(machine, out, out, x, block, routing, warm, after_requests);
}

}  // namespace localmla
