#pragma once

#include "support/support.h"

namespace lockstep::test {

/// The CPU always calls the function.
inline int64_t on_a_gpu(int64_t replays) { return device().is_cuda() ? replays : 0; }

inline void add_state(StateDict& state, const std::string& prefix, const StateDict& more) {
  for (const auto& [key, value] : more) state[prefix + key] = value.clone();
}

/// A small fp16 training with noise and dropout, whose steps go through a graph or not.
struct Training {
  explicit Training(bool captured) : captured(captured) { model.to(device()); }

  Tensors train(const Tensors& inputs) {
    const amp::Autocast autocast(F16);
    const Tensor loss = square(model(inputs[0] + randn_like(inputs[0]))).mean();
    scaler.backward(loss);
    in_mid_step();
    scaler.step(optimizer);
    optimizer.zero_grad();
    return {loss.detach()};
  }

  Tensor batch(int64_t size = 4) { return counting({size, 3}) / 8 - 0.1 * static_cast<double>(++batches); }

  void steps(int count, int64_t size = 4) {
    for (int i = 0; i < count; ++i)
      losses.push_back((captured ? graph({batch(size)}) : train({batch(size)}))[0]);
  }

  /// All that has happened, and all that the next step depends on.
  StateDict state() const {
    StateDict all{{"losses", stack(losses)}};
    add_state(all, "model.", model.state_dict());
    add_state(all, "optimizer.", optimizer.state_dict());
    add_state(all, "scaler.", scaler.state_dict());
    add_state(all, "generator.", default_generator().state_dict());
    all["next draw"] = rand({2}, on_device());
    return all;
  }

  bool captured;
  GeneratorGuard seeded{Generator(1)};
  nn::Sequential model{nn::Linear(3, 5), nn::BatchNorm1d(5), nn::Dropout(0.25), nn::Linear(5, 1)};
  optim::Adam optimizer{model.parameters(), {.lr = 0.05, .max_consecutive_skips = 3}};
  amp::GradScaler scaler{{.init_scale = 64, .growth_interval = 3}};
  std::function<void()> in_mid_step = [] {};
  CudaGraph graph{device(), [this](const Tensors& inputs) { return train(inputs); }};
  Tensors losses;
  int batches = 0;
};

/// `script` ends in the same state with a graph as without, and the graph is replayed so many times.
inline Verdict acts_as_eagerly(int64_t replays, const std::function<void(Training&)>& script) {
  std::array<StateDict, 2> states;
  for (const bool captured : {false, true}) {
    Training run(captured);
    script(run);
    if (captured && run.graph.replays() != on_a_gpu(replays))
      return testing::AssertionFailure() << "there were " << run.graph.replays() << " replays";
    states.at(captured ? 1 : 0) = run.state();
  }
  return identical(states[1], states[0]);
}

}  // namespace lockstep::test
