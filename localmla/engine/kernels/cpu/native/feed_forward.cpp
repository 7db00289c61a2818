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
