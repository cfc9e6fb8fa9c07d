// Usage: stored write|open FOLDER
// `write` leaves an unfinished run and sweep in FOLDER. `open` finishes both, and compares the run with one
// that had no break and no sharding. Both take one or two ranks.

#include "../0.1.0/expect.h"
#include "headers.h"

using namespace lockstep;
using namespace held;
namespace fs = std::filesystem;

namespace {

using States = std::map<std::string, StateDict>;

struct OwnOptimizer : optim::Optimizer {
  explicit OwnOptimizer(const Tensor& weight) : Optimizer("Own", {"total"}, {{.params = {weight}}}, {}) {}
  void update(const optim::ParamUpdate& s) const override {
    s.param.sub_(s.lr * s.state.at("total").add_(s.grad));
  }
};

struct Net : nn::Module {
  Tensor& a = parameter("a", ones({2, 2}));
  Tensor& b = parameter("b", ones({2}));
  Tensor& c = parameter("c", ones({2}));
  Tensor& d = parameter("d", ones({2}));
};

enum class Start { Afresh, FromSave, FromStateDicts };

/// Trains until step `to`, and returns the state dicts.
States train(const dist::ProcessGroup& group, const fs::path& folder, Start start, int64_t to, bool shard) {
  // F16 brings a loss scale. Without autocast the sums are in f32, so that processors agree closely.
  training::Accelerator accelerator({.precision = DType::F16,
                                     .seed = 1,
                                     .device = Device(),
                                     .group = group,
                                     .data_parallel = {.shard_optimizer = shard},
                                     .scaler = {.init_scale = 4, .growth_interval = 2}});
  Net net;
  optim::Muon muon({net.a});
  optim::RMSprop rmsprop({net.b}, {.momentum = 0.5, .centered = true});
  optim::AdamW adamw({net.c}, {.lr = 0.05});
  OwnOptimizer own(net.d);
  optim::AveragedModel<Net> average(Net(), {.decay = 0.5});
  data::DataLoader loader(data::TensorDataset({arange(64.0).view({32, 2}) / 16}),
                          {.batch_size = 4 / group.world_size(), .shuffle = true});
  const auto each_part = [&](const auto& visit) {
    visit("model", net);
    visit("muon", muon);
    visit("rmsprop", rmsprop);
    visit("adamw", adamw);
    visit("own", own);
    visit("average", average);
    visit("loader", loader);
  };
  each_part([&](const std::string& name, auto& part) { accelerator.prepare(name, part); });
  training::JsonLinesTracker lines(folder);
  training::TensorBoardTracker board(folder);
  if (start != Start::FromStateDicts) {
    accelerator.prepare("lines", lines);
    accelerator.prepare("board", board);
  }
  if (start == Start::FromSave) accelerator.load_state(folder / "checkpoints");
  if (start == Start::FromStateDicts)
    each_part([&](const std::string& name, auto& part) {
      part.load_state_dict(load_safetensors(folder / (name + ".safetensors")));
    });
  expect(muon.applied_steps() == (start == Start::Afresh ? 0 : 3));

  while (muon.applied_steps() < to) {
    const Tensor x = loader.next()[0];
    // No gradient depends on `a`, so that Muon's rounding to bf16 stays below the tolerance.
    const Tensor loss = (matmul(x, net.a) + square(net.b - x) + square(net.c + x) + square(net.d * x)).mean();
    accelerator.backward(loss);
    average.update_parameters(net, accelerator.step(muon, rmsprop, adamw, own).skipped);
    accelerator.log({{"loss", loss}});
  }
  if (start == Start::Afresh) accelerator.save_state(folder / "checkpoints");
  accelerator.end_training();
  States states;
  each_part([&](const std::string& name, auto& part) { states[name] = part.state_dict(); });
  return states;
}

/// The trials' losses are 2, 4, 5 and 1. The third is stopped only if the reports of the first two are known.
std::vector<training::TrialResult> sweep_to(const dist::ProcessGroup& group, const fs::path& folder,
                                            int64_t count) {
  if (group.rank() == 0)
    std::ofstream("sweep.yaml") << "method: grid\nmetric: {name: loss}\nearly_terminate: {type: hyperband, "
                                   "min_iter: 1}\nparameters: {sizes: {values: [[2], [4, 0], [5], [1]]}}\n";
  const auto function = [&](const training::Trial& trial, const dist::ProcessGroup& /*group*/) {
    expect(trial.number >= count - 2, "a trial was repeated");
    const double loss = trial.get<std::vector<double>>("sizes")[0];
    trial.report(loss);
    return training::TrialMetrics{{"loss", loss}};
  };
  return training::run_sweep("sweep.yaml", folder, function,
                             {.count = count, .group = group, .file = nullptr});
}

void write_stored(const dist::ProcessGroup& group, const fs::path& folder) {
  States states = train(group, folder, Start::Afresh, 3, true);
  sweep_to(group, folder / "sweep", 2);
  if (group.rank() > 0) return;
  states["wandb"] = training::WandbTracker().state_dict();
  for (const auto& [name, state] : states) save_safetensors(state, folder / (name + ".safetensors"));
}

void open_stored(const dist::ProcessGroup& group, const fs::path& folder) {
  const States unbroken = train(group, "unbroken", Start::Afresh, 6, false);
  for (const Start start : {Start::FromSave, Start::FromStateDicts}) {
    const States resumed = train(group, folder, start, 6, true);
    for (const auto& [name, state] : unbroken) {
      for (const auto& [key, value] : state) expect_alike(resumed.at(name).at(key), value);
    }
  }
  const StateDict run = load_safetensors(folder / "wandb.safetensors");
  training::WandbTracker tracker;
  tracker.load_state_dict(run);
  expect_alike(tracker.state_dict().at("run_id"), run.at("run_id"));

  std::string ranking;
  for (const training::TrialResult& result : sweep_to(group, folder / "sweep", 4))
    ranking +=
        printed(result.trial.get<std::vector<int64_t>>("sizes")[0]) + (result.stopped ? " stopped, " : ", ");
  expect(ranking == "1, 2, 4 stopped, 5 stopped, ", ranking);
}

}  // namespace

int main(int argc, char** argv) {
  return status_of([&] {
    const std::string task = argc == 3 ? argv[1] : "";
    if (task != "write" && task != "open") throw Error("usage: stored write|open FOLDER");
    (task == "write" ? write_stored : open_stored)(dist::init_process_group(), argv[2]);
  });
}
