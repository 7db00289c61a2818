#include "feed_forward.h"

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

  int count() const { return int(tokens.size()); }
};

Matrix placed(Matrix matrix, int64_t address) {
  matrix.codes = reinterpret_cast<const uint8_t*>(address + intptr_t(matrix.codes));
  matrix.scales = reinterpret_cast<const uint16_t*>(address + intptr_t(matrix.scales));
  return matrix;
}

// Adds a job for each MLP that is picked and held here.
void add_jobs(Machine& machine, Scratch& scratch, Rows x, const FeedForward& block, const Mlps& mlps,
              Routing routing, std::vector<Job>& jobs) {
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

void allocate_hidden(Scratch& scratch, std::vector<Job>& jobs) {
  size_t rows = 0, bytes = 0;
  for (const Job& job : jobs) {
    rows += job.count();
    bytes += job.count() * operand_bytes(job.down);
  }
  void** row = scratch.take<void*>(rows);
  uint8_t* memory = scratch.take<uint8_t>(bytes);
  for (Job& job : jobs) {
    job.hidden = row;
    for (int i = 0; i < job.count(); ++i, memory += operand_bytes(job.down)) *row++ = memory;
  }
}

void open_gates(Machine& machine, const std::vector<Job>& jobs, Activation activation) {
  struct Band {
    const Job* job;
    int first, count;
  };
  int total = 0;
  for (const Job& job : jobs) total += job.down.columns;
  std::vector<Band> bands;
  for (const Job& job : jobs) {
    const int size = machine.piece_size(total / 4 + 1, BAND_STEP, widest_band(job.count()));
    for (int first = 0; first < job.down.columns; first += size) {
      bands.push_back({&job, first, smaller(size, job.down.columns - first)});
    }
  }
  machine.pool.run(int(bands.size()), [&](int index) {
    const auto [job, first, count] = bands[index];
    Scratch scratch;
    const Rows gate{scratch.take<float>(job->count() * count), job->count(), count};
    const Rows up{scratch.take<float>(job->count() * count), job->count(), count};
    const Leaves& leaves = machine.leaves;
    leaves.multiply(job->gate_up.slice(first, count), job->inputs.data(), gate);
    leaves.multiply(job->gate_up.slice(job->down.columns + first, count), job->inputs.data(), up);
    leaves.activate(activation, gate.data, up.data, job->count() * count);
    for (int i = 0; i < job->count(); ++i) {
      leaves.prepare(job->down.element, gate[i], first, count, job->hidden[i]);
    }
  });
}

// A task owns some output columns for all jobs, so that sums need no lock and keep their order.
void add_outputs(Machine& machine, const std::vector<Job>& jobs, Rows out) {
  machine.split(jobs[0].down.rows, BAND_STEP, widest_band(out.count), [&](int first, int count) {
    for (const Job& job : jobs) {
      Scratch scratch;
      const Rows band{scratch.take<float>(job.count() * count), job.count(), count};
      machine.leaves.multiply(job.down.slice(first, count), job.hidden, band);
      for (int i = 0; i < job.count(); ++i) {
        machine.leaves.add_scaled(band[i], count, job.weights[i], out[job.tokens[i]] + first);
      }
    }
  });
}

}  // namespace

void add_feed_forward(Machine& machine, Rows out, Rows x, const FeedForward& block, Routing routing) {
  Scratch scratch;
  std::vector<Job> jobs;
  if (block.dense) add_jobs(machine, scratch, x, block, *block.dense, {nullptr, nullptr, 1}, jobs);
  if (block.experts) add_jobs(machine, scratch, x, block, *block.experts, routing, jobs);
  if (jobs.empty()) return;
  allocate_hidden(scratch, jobs);
  open_gates(machine, jobs, block.activation);
  add_outputs(machine, jobs, out);
}

}  // namespace localmla
