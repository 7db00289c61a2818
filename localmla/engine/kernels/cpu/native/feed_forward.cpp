#include "feed_forward.h"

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

// Adds a job for each MLP that is picked and held here.
void add_jobs(SharedInputs& inputs, int tokens, float scale, const Mlps& mlps, Routing routing,
              std::vector<Job>& jobs, std::vector<Pick>& picks) {
  std::vector<int> job_of(mlps.count, -1);
  for (int pick = 0; pick < tokens * routing.top_k; ++pick) {
    const int32_t picked = routing.experts ? routing.experts[pick] : 0;
    const int token = pick / routing.top_k, mlp = expert_of(picked);
    if (mlp < 0 || !mlps.addresses[mlp]) continue;
    if (job_of[mlp] < 0) {
      job_of[mlp] = int(jobs.size());
      const int64_t address = mlps.addresses[mlp];
      const auto& [gate, up, down] = mlps.layout_of(mlp);
      jobs.push_back({address, placed(gate, address), placed(up, address), placed(down, address),
                      columns_elsewhere(picked)});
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
void prepare_permuted_inputs(Machine& machine, Scratch& scratch, Rows x, Norm norm,
                             std::vector<Job>& jobs) {
  struct Task {
    const Matrix& matrix;
    const std::vector<int>& tokens;
    std::vector<void*>& operands;
  };
  std::vector<Task> tasks;
  for (Job& job : jobs) {
    if (job.gate.order) tasks.push_back({job.gate, job.tokens, job.gate_inputs});
    if (job.up.order && !job.up_inputs.empty())
      tasks.push_back({job.up, job.tokens, job.up_inputs});
  }
  if (tasks.empty()) return;
  size_t bytes = 0;
  for (const Task& task : tasks) bytes += task.tokens.size() * operand_bytes(task.matrix);
  uint8_t* memory = scratch.take<uint8_t>(bytes);
  for (const Task& task : tasks) {
    for (void*& operand : task.operands) {
      operand = memory;
      memory += operand_bytes(task.matrix);
    }
  }
  machine.for_each(int(tasks.size()), [&](int number) {
    const auto& [matrix, tokens, operands] = tasks[number];
    for (size_t i = 0; i < tokens.size(); ++i) {
      prepare_operand(machine.leaves, x[tokens[i]], norm, matrix, operands[i]);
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

void open_gates(const Machine& machine, const Job& job, Activation activation, int first,
                int count) {
  const Leaves& leaves = machine.leaves;
  Scratch scratch;
  const Rows gate{scratch.take<float>(job.count() * count), job.count(), count};
  const Rows up{scratch.take<float>(job.count() * count), job.count(), count};
  const std::vector<void*>& up_inputs = job.up_inputs.empty() ? job.gate_inputs : job.up_inputs;
  machine.multiply(job.gate.slice(first, count), job.gate_inputs.data(), gate);
  machine.multiply(job.up.slice(first, count), up_inputs.data(), up);
  leaves.activate(activation, gate.data, up.data, job.count() * count);
  for (int i = 0; i < job.count(); ++i) {
    leaves.prepare(job.down.element, gate[i], first, count, job.hidden[i]);
  }
}

void multiply_down(const Machine& machine, const Job& job, int first, int count) {
  const Rows band{job.outputs.data + first, job.count(), job.outputs.stride};
  machine.multiply(job.down.slice(first, count), job.hidden, band);
}

// One task has these columns for all jobs, so the sums need no lock. A token's outputs are added in
// the order of its picks, so its result does not depend on the other tokens in the batch.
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
  SharedInputs inputs(machine, scratch, x, block.norm);
  const Routing unrouted{nullptr, nullptr, 1};
  if (block.dense) add_jobs(inputs, x.count, block.scale, *block.dense, unrouted, jobs, picks);
  if (block.experts) add_jobs(inputs, x.count, block.scale, *block.experts, routing, jobs, picks);
  if (jobs.empty()) return;
  prepare_permuted_inputs(machine, scratch, x, block.norm, jobs);
  allocate_results(scratch, jobs);

  const std::vector<Band> bands = cut_bands(jobs, warm, machine.pool.threads());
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
