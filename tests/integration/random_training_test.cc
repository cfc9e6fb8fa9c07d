// Seeded random training programs, each run eagerly and through a CudaGraph, must give the same bits.
// When you add state that a step reads or writes, add an option or an event for it here.
// LOCKSTEP_RANDOM_PROGRAMS sets how many programs run.
#include <bit>
#include <cstdlib>
#include <random>
#include <set>

#include "support/support.h"

namespace lockstep::test {
namespace {
namespace random_training {

constexpr int kDefaultSeeds = 25;
constexpr int kEventsPerProgram = 5;

using Words = std::set<std::string>;

/// Draws a program and puts it into words. The test fails if an option never meets a replay that steps.
struct Choices {
  explicit Choices(int seed) : engine(seed) {}

  /// The standard's distributions differ between libraries; its engines do not.
  int below(size_t count) { return static_cast<int>(engine() % count); }

  int one_of(const std::vector<std::string>& options) {
    offered.insert(options.begin(), options.end());
    const int index = below(options.size());
    story += options[index] + "; ";
    taken.insert(options[index]);
    return index;
  }
  bool maybe(const std::string& option) { return one_of({"no " + option, option}) == 1; }

  std::mt19937 engine;
  std::string story;
  Words offered;
  Words taken;
};

struct TinyNet : nn::Module {
  explicit TinyNet(Choices& choose)
      : normalizes(choose.maybe("batch norm")),
        drops(choose.maybe("dropout")),
        recomputes(choose.maybe("checkpoint")),
        chunks(choose.one_of({"split", "chunk"}) == 1) {
    if (choose.maybe("tied parameter")) head.weight = embedding.weight;
    if (choose.maybe("unused parameter")) parameter("unused", ones({3}));
  }

  Tensor operator()(In x, In ids) {
    const Tensor sum = x + embedding(ids);
    const Tensor wide = recomputes ? checkpoint(hidden, sum) : hidden(sum);
    const Tensors halves = chunks ? wide.chunk(2, 1) : wide.split(4, 1);
    Tensor y = halves[0] * halves[1];
    if (normalizes) y = norm(y);
    return head(drops ? drop(y) : y);
  }

  bool normalizes, drops, recomputes, chunks;
  nn::Embedding& embedding = child("embedding", nn::Embedding(4, 4));
  nn::Linear& hidden = child("hidden", nn::Linear(4, 8));
  nn::BatchNorm1d& norm = child("norm", nn::BatchNorm1d(4));
  nn::Dropout& drop = child("drop", nn::Dropout(0.25));
  nn::Linear& head = child("head", nn::Linear(4, 4));
};

std::unique_ptr<optim::Optimizer> draw_optimizer(Choices& choose, const Tensors& params) {
  const int kind = choose.one_of({"Adam", "AdamW", "SGD", "SGD with momentum", "Adafactor"});
  std::vector<optim::ParamGroup> groups{{.params = params}};
  if (choose.maybe("groups")) {
    groups[0].params.pop_back();
    groups.push_back({.params = {params.back()}, .lr = 0.01, .weight_decay = 0.1});
  }
  const auto make = [&]<class Kind>(std::type_identity<Kind>, auto options) {
    options.lr = 0.03;
    if (choose.maybe("fused clipping")) options.max_grad_norm = 0.2;
    if (choose.maybe("schedule"))
      options.schedule = {static_cast<optim::Decay>(choose.below(5)), 2, 40, 3, 0.8};
    return std::make_unique<Kind>(groups, options);
  };
  if (kind == 0) return make(std::type_identity<optim::Adam>(), optim::AdamOptions());
  if (kind == 1) return make(std::type_identity<optim::AdamW>(), optim::AdamWOptions());
  if (kind == 4)
    return make(std::type_identity<optim::Adafactor>(), optim::AdafactorOptions{.relative_step = false});
  return make(std::type_identity<optim::SGD>(), optim::SGDOptions{.momentum = kind == 3 ? 0.9 : 0});
}

/// One run of a seed's program. No draw may depend on a result, so that both runs are of one program.
struct Trainee {
  enum Weighting { kNone, kNumber, kTensor };

  Trainee(int seed, bool use_graph) : choose(seed), through_graph(use_graph) {
    restart_samples();
    const amp::GradScalerOptions scaling{.init_scale = 64, .growth_interval = 3, .enabled = precision == F16};
    if (choose.maybe("Accelerator")) {
      accelerator.emplace(training::AcceleratorOptions{.precision = precision,
                                                       .accumulation_steps = micro_batches,
                                                       .seed = seed,
                                                       .device = device(),
                                                       .group = dist::ProcessGroup(),
                                                       .scaler = scaling});
    } else {
      seeded.emplace(Generator(seed));
      if (choose.maybe("GradScaler") || precision == F16) scaler.emplace(scaling);
    }
    model.emplace(choose);
    accelerator ? accelerator->prepare("model", *model) : model->to(device());
    std::vector<Tensors> shares(1 + choose.one_of({"one optimizer", "two optimizers", "three optimizers"}));
    for (size_t i = 0; In parameter : model->parameters()) shares[i++ % shares.size()].push_back(parameter);
    for (const Tensors& share : shares) {
      optimizers.push_back(draw_optimizer(choose, share));
      if (accelerator) accelerator->prepare(std::to_string(optimizers.size()), *optimizers.back());
    }
    const bool jointly = shares.size() > 1 && choose.one_of({"stepped singly", "stepped jointly"}) == 1;
    for (const auto& optimizer : optimizers) {
      if (steps.empty() || !jointly) steps.emplace_back();
      steps.back().emplace_back(*optimizer);
    }
    if (weighting == kNumber && micro_batches > 1 && choose.maybe("number 0 as weight")) first_weight = 0;
  }

  /// Four tensors for each micro-batch: features, indices, targets and a weight.
  Tensors draw_batch() {
    Tensors batch;
    for (int i = 0; i < micro_batches; ++i) {
      batch.insert(batch.end(), {sample({rows, 4}, F32), integers({rows}, 0, 4),
                                 sample({rows, 4}, F32, -target_size, target_size),
                                 full({}, choose.below(4), on_device())});
      target_size = 1;
    }
    return batch;
  }

  Tensor backward(const Tensors& batch, size_t part) {
    const amp::Autocast autocast = accelerator ? accelerator->autocast() : amp::Autocast(precision);
    const Tensor loss = mse_loss((*model)(batch[4 * part], batch[4 * part + 1]), batch[4 * part + 2]);
    BackwardOptions options;
    if (weighting == kNumber) options.weight = first_weight + part;
    if (weighting == kTensor) options.weight = batch[4 * part + 3];
    if (accelerator) {
      accelerator->backward(loss, options);
    } else {
      scaler ? scaler->backward(loss, options) : loss.backward(options);
    }
    return loss.detach();
  }

  /// The function that is captured. Its last result says whether the last step was skipped.
  Tensors train(const Tensors& batch) {
    Tensors results;
    for (const auto& together : steps) {
      // An accelerator's step clears every gradient, so each step needs a window of its own.
      if (accelerator || results.empty()) {
        for (int i = 0; i < micro_batches; ++i) results.push_back(backward(batch, i));
        const Tensors all = model->parameters();
        if (clips)
          results.push_back(accelerator ? accelerator->clip_grad_norm_(all, 0.3)
                                        : optim::clip_grad_norm_(all, 0.3));
        if (returns_gradient) results.push_back(model->head.bias.grad().clone());
      }
      const optim::StepResult result = accelerator ? accelerator->step(together) : optim::step(together);
      results.insert(results.end(), {result.grad_norm, result.skipped});
    }
    if (!accelerator) model->zero_grad();
    return results;
  }

  /// Keeps bits, because comparing values would take -0 for 0.
  void record(const std::string& name, In value) {
    std::vector<int64_t> bits;
    if (value.defined() && is_floating_point(value.dtype())) {
      for (const double element : values(value)) bits.push_back(std::bit_cast<int64_t>(element));
    } else if (value.defined()) {
      bits = value.to_vector<int64_t>();
    }
    trace.emplace_back(name + " after " + std::to_string(calls) + " calls", bits);
  }
  void record(const std::string& name, const StateDict& state) {
    for (const auto& [key, value] : state) record(name + key, value);
  }

  void record_state() {
    record("model.", model->state_dict());
    record("generator.", default_generator().state_dict());
    for (const auto& optimizer : optimizers) record("optimizer.", optimizer->state_dict());
    for (In parameter : model->parameters()) record("gradient of " + parameter.name(), parameter.grad());
    if (scaler) record("scaler.", scaler->state_dict());
    if (accelerator) record("loss scale", accelerator->loss_scale());
    if (accelerator) record("steps", tensor(accelerator->steps()));
  }

  void call() {
    const int64_t replays = graph.replays();
    const Tensors batch = draw_batch();
    const Tensors results = through_graph ? graph(batch) : train(batch);
    choose.story += "call " + std::to_string(++calls) + "; ";
    for (size_t i = 0; i < results.size(); ++i) record("result " + std::to_string(i), results[i]);
    if (graph.replays() > replays) {
      const char* outcome = results.back().item<bool>() ? ", and a skip" : "";
      for (const std::string& option : choose.taken) met.insert(option + outcome);
      if (weighting == kTensor && batch[3].item() == 0) met.insert("tensor 0 as weight");
      // A capture outlives only one call that is no replay.
      if (replays > 0 && calls - last_replay > 2) met.insert("a second capture");
      last_replay = calls;
    }
    if (choose.below(10) == 0) record_state();
  }

  void draw_event() {
    choose.story += "\n  ";
    choose.taken.clear();
    const std::array<nn::Module*, 3> parts{&model->embedding, &model->hidden, &model->norm};
    const auto part = [&] { return parts[choose.one_of({"the embedding", "the hidden layer", "the norm"})]; };
    const auto for_one_call = [&](const auto& toggle) { toggle(), call(), toggle(); };
    const auto toggle_rows = [&] { rows = 7 - rows; };
    const auto toggle_mode = [&] { model->train(!model->is_training()); };
    const std::map<std::string, std::function<void()>> events{
        {"freeze", [&] { part()->freeze(); }},
        {"freeze, three calls and unfreeze",
         [&] { part()->freeze(), call(), call(), call(), model->unfreeze(); }},
        {"toggle train and eval", toggle_mode},
        {"one call in the other mode", [&] { for_one_call(toggle_mode); }},
        {"another shape", toggle_rows},
        {"one call in another shape", [&] { for_one_call(toggle_rows); }},
        {"set_lr", [&] { optimizers.back()->set_lr(0.1 / calls); }},
        {"write to a parameter", [&] { part()->parameters()[0].detach().mul_(0.5); }},
        {"load the model, scaler and generator", [&] { load_saved(); }},
        {"load an optimizer", [&] { optimizers[0]->load_state_dict(saved["optimizer"]); }},
        {"overflow", [&] { target_size = precision == F16 ? 1e6 : INFINITY; }},
        {"NaN", [&] { target_size = kNan; }},
        {"eager step", [&] { record("eager loss", train(draw_batch())[0]); }},
        {"requires_grad_(false)", [&] { part()->parameters()[0].requires_grad_(false); }},
        {accelerator ? "dropped window" : "pending gradient", [&] { stray_backward(); }}};
    std::vector<std::string> names;
    names.reserve(events.size());
    for (const auto& event : events) names.push_back(event.first);
    events.at(names[choose.one_of(names)])();
  }

  void load_saved() {
    model->load_state_dict(saved["model"]);
    default_generator().load_state_dict(saved["generator"]);
    if (scaler) scaler->load_state_dict(saved["scaler"]);
  }

  /// Leaves gradients for the next call, except under an accelerator, whose window they would overfill.
  void stray_backward() {
    backward(draw_batch(), 0);
    record_state();
    if (accelerator) accelerator->zero_grad();
  }

  void run() {
    call();
    for (const auto& [key, value] : model->state_dict()) saved["model"][key] = value.clone();
    saved["optimizer"] = optimizers[0]->state_dict();
    saved["generator"] = default_generator().state_dict();
    if (scaler) saved["scaler"] = scaler->state_dict();
    call(), call();
    for (int i = 0; i < kEventsPerProgram; ++i) {
      draw_event();
      for (int left = 2 + choose.below(3); left > 0; --left) call();
    }
    record_state();
    stray_backward();
  }

  Choices choose;
  bool through_graph;
  DType precision = std::array{F32, BF16, F16}[choose.one_of({"fp32", "bf16", "fp16"})];
  int micro_batches = 1 + choose.one_of({"one micro-batch", "two micro-batches", "three micro-batches"});
  int weighting = choose.one_of({"unweighted", "numbers as weights", "tensors as weights"});
  bool clips = choose.maybe("clip_grad_norm_");
  bool returns_gradient = choose.maybe("gradient among the results");
  size_t first_weight = 2;
  int64_t rows = 4;
  double target_size = 1;  ///< of the next micro-batch only

  std::optional<GeneratorGuard> seeded;
  std::optional<training::Accelerator> accelerator;
  std::optional<amp::GradScaler> scaler;
  std::optional<TinyNet> model;
  std::vector<std::unique_ptr<optim::Optimizer>> optimizers;
  std::vector<std::vector<std::reference_wrapper<optim::Optimizer>>> steps;
  std::map<std::string, StateDict> saved;
  CudaGraph graph{device(), [this](const Tensors& batch) { return train(batch); }};

  int calls = 0;
  int last_replay = 0;
  Words met;  ///< the options and events that a replay followed, before the next event
  std::vector<std::pair<std::string, std::vector<int64_t>>> trace;
};

TEST(RandomPrograms, TrainToTheSameBitsEagerlyAndThroughACudaGraph) {
  if (device().is_cpu()) GTEST_SKIP() << "the CPU captures nothing, so both runs would be eager";
  const char* count = std::getenv("LOCKSTEP_RANDOM_PROGRAMS");
  const int seeds = count != nullptr ? std::stoi(count) : kDefaultSeeds;
  Words wanted{"overflow, and a skip", "NaN, and a skip", "tensor 0 as weight", "a second capture"};
  Words met;
  int64_t calls = 0;
  int64_t replays = 0;
  for (int seed = 0; seed < seeds; ++seed) {
    decltype(Trainee::trace) eager;
    for (const bool through_graph : {false, true}) {
      Trainee trainee(seed, through_graph);
      const auto program = [&] { return "seed " + std::to_string(seed) + ": " + trainee.choose.story; };
      ASSERT_NO_THROW(trainee.run()) << (through_graph ? "through the graph, " : "eagerly, ") << program();
      if (!through_graph) {
        eager = std::move(trainee.trace);
        continue;
      }
      for (size_t i = 0; i < std::min(eager.size(), trainee.trace.size()); ++i)
        ASSERT_EQ(trainee.trace[i], eager[i]) << program();
      ASSERT_EQ(trainee.trace.size(), eager.size()) << program();
      wanted.merge(trainee.choose.offered);
      met.merge(trainee.met);
      calls += trainee.calls;
      replays += trainee.graph.replays();
    }
  }
  if (seeds < kDefaultSeeds) return;
  EXPECT_GT(2 * replays, calls) << "most calls must be replays, or the test compares eager runs";
  for (const std::string& feature : wanted)
    EXPECT_TRUE(met.contains(feature)) << "no replay met '" << feature << "'; raise kDefaultSeeds";
}

}  // namespace random_training
}  // namespace
}  // namespace lockstep::test
