// Uses the release's optimizers, data, collectives, accelerator and sweeps, and checks them against
// arithmetic. It runs on one rank or two, and writes its files to the current folder.

#include <cstdio>

#include "expect.h"

using namespace lockstep;
using namespace held;

namespace {

struct OneWeight : nn::Module {
  explicit OneWeight(double start = 2) : w(parameter("w", tensor({start}))) {}
  Tensor& w;
};

/// Halves the rate of the second step.
const optim::Schedule kWarmUp = {.warmup_steps = 2};

/// A weight of 2 after its first update, with a gradient of 4, in the optimizer's second step.
template <class Optimizer, class Options>
Tensor after_one_step(const Options& options) {
  const OneWeight model;
  const OneWeight other;
  const std::vector<Tensor> params = {model.w, other.w};
  Optimizer optimizer(params, options);
  other.w.set_grad(ones({1}));
  optimizer.step();
  optimizer.zero_grad();
  (4 * model.w).sum().backward();
  const optim::StepResult result = optimizer.step();
  expect(result.grad_norm.item() == 4 && !result.skipped.item<bool>());
  optimizer.zero_grad();
  expect(!model.w.grad().defined() && optimizer.applied_steps() == 2 && optimizer.skipped_steps() == 0);
  Optimizer restored(std::vector<optim::ParamGroup>{{.params = params}}, options);
  restored.load_state_dict(optimizer.state_dict());
  expect(restored.applied_steps() == 2);
  return model.w;
}

// Each clips the gradient to 1, and has a rate of 0.1 after the warm-up's factor.
void check_optimizers() {
  for (const auto& options :
       both_ways<optim::SGDOptions>({0.2, 0.5, 0, 0.25, true, 1, kWarmUp, 7}, {.lr = 0.2,
                                                                               .momentum = 0.5,
                                                                               .dampening = 0,
                                                                               .weight_decay = 0.25,
                                                                               .nesterov = true,
                                                                               .max_grad_norm = 1,
                                                                               .schedule = kWarmUp,
                                                                               .max_consecutive_skips = 7})) {
    expect_values(after_one_step<optim::SGD>(options), {2 - 0.1 * 1.5 * (1 + 0.25 * 2)});
    expect(options.max_consecutive_skips == 7);
  }
  for (const auto& options : both_ways<optim::AdamOptions>({0.2, {0.5, 0.6}, 1, 0.25, 1, kWarmUp, 7},
                                                           {.lr = 0.2,
                                                            .betas = {0.5, 0.6},
                                                            .eps = 1,
                                                            .weight_decay = 0.25,
                                                            .max_grad_norm = 1,
                                                            .schedule = kWarmUp,
                                                            .max_consecutive_skips = 7})) {
    expect_values(after_one_step<optim::Adam>(options), {2 - 0.1 * 1.5 / (1.5 + 1)});
    expect(options.max_consecutive_skips == 7);
  }
  for (const auto& options : both_ways<optim::AdamWOptions>({0.2, {0.5, 0.6}, 1, 0.25, 1, kWarmUp, 7},
                                                            {.lr = 0.2,
                                                             .betas = {0.5, 0.6},
                                                             .eps = 1,
                                                             .weight_decay = 0.25,
                                                             .max_grad_norm = 1,
                                                             .schedule = kWarmUp,
                                                             .max_consecutive_skips = 7})) {
    expect_values(after_one_step<optim::AdamW>(options), {2 * (1 - 0.1 * 0.25) - 0.1 / (1 + 1)});
    expect(options.max_consecutive_skips == 7);
  }
  // The update of 1 is clipped to 0.5, momentum passes half of it, and the weight's scale doubles the rate.
  for (const auto& options : both_ways<optim::AdafactorOptions>(
           {0.2, {1e-30, 1e-3}, 0.5, -0.7, 0.5, 0.25, true, false, false, 1, kWarmUp, 7},
           {.lr = 0.2,
            .eps = {1e-30, 1e-3},
            .clip_threshold = 0.5,
            .decay_rate = -0.7,
            .beta1 = 0.5,
            .weight_decay = 0.25,
            .scale_parameter = true,
            .relative_step = false,
            .warmup_init = false,
            .max_grad_norm = 1,
            .schedule = kWarmUp,
            .max_consecutive_skips = 7})) {
    expect_values(after_one_step<optim::Adafactor>(options), {2 * (1 - 0.2 * 0.25) - 0.2 * 0.25});
    expect(options.max_consecutive_skips == 7);
  }
  expect_values(after_one_step<optim::SGD>(optim::SGDOptions()), {2 - 0.001 * 4});
  expect_values(after_one_step<optim::Adam>(optim::AdamOptions()), {2 - 0.001});
  expect_values(after_one_step<optim::Adafactor>(optim::AdafactorOptions()), {2 - 0.01 * 2});
}

class UserOptimizer : public optim::SGD {
 public:
  explicit UserOptimizer(const nn::Module& model) : SGD(model.parameters(), {.lr = 1}) {}
};

void check_groups_and_schedules() {
  const OneWeight a;
  const OneWeight b;
  const std::array<double, 2> betas = {0.5, 0.6};
  for (const auto& group : both_ways<optim::ParamGroup>(
           {{a.w}, 0.5, betas, 1.0, {}, 0.0},
           {.params = {a.w}, .lr = 0.5, .betas = betas, .eps = 1.0, .momentum = {}, .weight_decay = 0.0})) {
    optim::AdamW first(std::vector{group});
    const std::unique_ptr<optim::Optimizer> second = std::make_unique<UserOptimizer>(b);
    const double a_before = a.w.item();
    const double b_before = b.w.item();
    (6 * a.w + 8 * b.w).sum().backward();
    expect_values(optim::clip_grad_norm_({a.w, b.w}, 5), {10});
    const auto [norms, skipped] = optim::step(first, *second);
    expect_values(cat({norms, a.w, b.w}), {3, 4, a_before - 0.5 * 3 / (3 + 1), b_before - 4});
    a.w.set_grad(full({1}, NAN));
    expect(!skipped.item<bool>() && optim::step({first, *second}).skipped.item<bool>());
    first.zero_grad();
    second->zero_grad();
    first.set_lr(0.25, 0);
    expect(first.lr(0) == 0.25 && first.skipped_steps() == 1);
  }
  // After one step of warm-up and one more, a third of the decay is over.
  using optim::Decay;
  const std::map<Decay, double> rates = {{Decay::Constant, 1},
                                         {Decay::Linear, 2.0 / 3},
                                         {Decay::Cosine, 0.75},
                                         {Decay::InverseSqrt, std::sqrt(0.5)},
                                         {Decay::Step, 0.3}};
  for (const auto& [decay, rate] : rates) {
    for (const auto& schedule : both_ways<optim::Schedule>(
             {decay, 1, 4, 1, 0.3},
             {.decay = decay, .warmup_steps = 1, .total_steps = 4, .step_size = 1, .gamma = 0.3})) {
      optim::SGD optimizer(a.parameters(), {.lr = 1, .schedule = schedule});
      for (int i = 0; i < 2; ++i) {
        a.w.set_grad(ones({1}));
        optimizer.step();
      }
      expect(is_near(optimizer.scheduled_lr(), rate), printed(optimizer.scheduled_lr()));
    }
  }
  using optim::PlateauMode, optim::ThresholdMode;
  for (const auto& options : both_ways<optim::ReduceLROnPlateauOptions>(
           {PlateauMode::Max, 0.5, 1, 2, ThresholdMode::Abs, 3, {0.6}, 0.01},
           {.mode = PlateauMode::Max,
            .factor = 0.5,
            .patience = 1,
            .threshold = 2,
            .threshold_mode = ThresholdMode::Abs,
            .cooldown = 3,
            .min_lr = {0.6},
            .eps = 0.01})) {
    UserOptimizer optimizer(a);
    optim::ReduceLROnPlateau plateau(optimizer, options);
    const StateDict fresh = plateau.state_dict();
    expect(!plateau.step(10) && !plateau.step(11) && plateau.step(11) && optimizer.lr() == 0.6);
    expect_values(plateau.state_dict().at("cooldown_counter"), {3});
    plateau.load_state_dict(fresh);
    expect_values(plateau.state_dict().at("cooldown_counter"), {0});
  }
  const optim::ReduceLROnPlateauOptions defaults;
  expect(defaults.mode == PlateauMode::Min && defaults.threshold_mode == ThresholdMode::Rel);
}

void check_mixed_precision() {
  for (const auto& options : both_ways<amp::GradScalerOptions>(
           {8, 1, true}, {.init_scale = 8, .growth_interval = 1, .enabled = true})) {
    const OneWeight model;
    UserOptimizer optimizer(model);
    amp::GradScaler scaler(options);
    const amp::Autocast autocast(DType::F16);
    expect(matmul(model.w, model.w).dtype() == DType::F16);
    expect_values(scaler.grad(matmul(model.w, model.w), model.w), {4});
    expect_values(scaler.grad(square(model.w), model.parameters(), {.retain_graph = true})[0], {4});
    scaler.backward(matmul(model.w, model.w));
    scaler.step(optimizer);
    expect(model.w.item() == -2 && scaler.get_scale() == 16);
    optimizer.zero_grad();
    scaler.backward(model.w.sum(), {.weight = 2});
    scaler.step(std::vector<std::reference_wrapper<optim::Optimizer>>{optimizer});
    amp::GradScaler restored;
    restored.load_state_dict(scaler.state_dict());
    expect(model.w.item() == -3 && restored.get_scale() == 32);
  }
}

struct UserDataset : data::Dataset {
  int64_t size() const override { return 9; }
  data::Sample get(int64_t index) const override { return {tensor(index * index)}; }
};

void check_loaders(const dist::ProcessGroup& group) {
  const auto negated = [](const std::vector<data::Sample>& samples) {
    return std::vector{-stack({samples[0][0], samples[1][0]})};
  };
  for (const auto& options :
       both_ways<data::DataLoaderOptions>({2, true, 1, negated, true, 3, 7, false}, {.batch_size = 2,
                                                                                     .shuffle = true,
                                                                                     .num_workers = 1,
                                                                                     .collate_fn = negated,
                                                                                     .drop_last = true,
                                                                                     .prefetch_factor = 3,
                                                                                     .seed = 7,
                                                                                     .sharded = false})) {
    data::DataLoader loader(std::make_shared<UserDataset>(), options);
    loader.shard(group);
    loader.to(Device());
    int batches = 0;
    for (const data::Batch& batch : loader) {
      expect_alike(batch[0], -square(tensor(batch.indices)));
      expect(batch.size() == 2 && batch.tensors.size() == 1);
      ++batches;
    }
    expect(batches == 4 && loader.size() == 4 && loader.epoch() == 1);
    data::DataLoader restored(UserDataset(), options);
    restored.load_state_dict(loader.state_dict());
    expect(restored.next().indices == loader.next().indices);
  }
  const data::TensorDataset rows({arange(3)});
  expect(rows.size() == 3 && rows.get(2)[0].item() == 2 && rows.tensors().size() == 1);
  data::DataLoader loader(rows);
  data::DataLoader::Iterator position = loader.begin();
  ++position;
  position++;
  expect(position != loader.end() && position->indices[0] == 2 && (*position)[0].item() == 2);
  expect(data::Batch{{}, {4, 5}}.size() == 2);
}

void check_files() {
  std::ofstream("bytes.idx") << std::string("\0\0\10\1\0\0\0\2\7\11", 10);
  expect_values(data::read_idx("bytes.idx"), {7, 9});
  std::ofstream("pairs.csv") << "de,en\nHund,dog\n";
  for (const auto& options :
       both_ways<data::TextPairOptions>({"en", "de"}, {.source = "en", .target = "de"})) {
    const data::TextPair pair = data::read_text_pairs("pairs.csv", options).at(0);
    expect(pair == data::TextPair{"dog", "Hund"} && pair.source == "dog" && pair.target == "Hund");
  }
  const Tensor images = tensor({1.0, 2.0}).view({2, 1, 1, 1});
  const std::array<double, 2> range = {0, 4};
  for (const auto& options :
       both_ways<data::GridOptions>({1, 1, true, range, false, 1}, {.nrow = 1,
                                                                    .padding = 1,
                                                                    .normalize = true,
                                                                    .value_range = range,
                                                                    .scale_each = false,
                                                                    .pad_value = 1})) {
    expect_values(data::make_grid(images, options)[0].select(1, 1), {1, 0.25, 1, 0.5, 1});
    data::save_image(images, "grid.png", options);
    expect(mentions(contents_of("grid.png"), std::string("IHDR\0\0\0\3\0\0\0\5", 12)));
  }
  for (int i = 0; i < 2; ++i) {
    std::FILE* file = std::fopen("progress.txt", "w");
    if (file == nullptr) throw Error("cannot write progress.txt");
    {
      training::ProgressBar bar(
          9, both_ways<training::ProgressBarOptions>(
                 {"epoch", file, 0.0}, {.desc = "epoch", .file = file, .min_interval = 0.0})[i]);
      bar.set_postfix({{"loss", tensor(0.5)}, {"skips", 2}});
      bar.update();
      bar.update(3);
      bar.close();
    }
    std::fclose(file);
    for (const char* part : {"epoch", "4/9", "loss=0.5"})
      expect(mentions(contents_of("progress.txt"), part), part);
  }
}

void check_collectives(const dist::ProcessGroup& group) {
  const int count = group.world_size();
  const double n = count;
  const double mine = group.rank() + 1;
  const double total = n * (n + 1) / 2;
  using dist::ReduceOp;
  for (const auto& [op, expected] : std::map<ReduceOp, double>{
           {ReduceOp::Sum, total}, {ReduceOp::Avg, total / n}, {ReduceOp::Min, 1}, {ReduceOp::Max, n}}) {
    const Tensor x = tensor(mine);
    group.all_reduce(x, op);
    expect_values(x, {expected});
    expect_values(group.reduce_scatter(full({count}, mine), op), {expected});
  }
  const Tensor x = tensor({mine});
  expect_alike(cat(group.all_gather(x)), arange(1, count + 1));
  group.broadcast(x, count - 1);
  expect_values(x, {n});
  expect(group.broadcast_bytes(printed(mine)) == "1" && group.local_rank() == group.rank());
  group.barrier(dist::Seconds(60));
  if (count > 1) {
    expect(group.bytes_communicated() > 0);
    expect_refusal<dist::MismatchError>([&] { group.all_reduce(ones({group.rank() + 1})); });
  }
  expect_refusal([] { throw dist::CommunicationError("gone"); });
  const dist::Seconds minute(60);
  for (const auto& options : both_ways<dist::ProcessGroupOptions>(
           {minute, 1, 0, 0, "127.0.0.1", 29500, "word"}, {.timeout = minute,
                                                           .world_size = 1,
                                                           .rank = 0,
                                                           .local_rank = 0,
                                                           .master_addr = "127.0.0.1",
                                                           .master_port = 29500,
                                                           .token = "word"})) {
    expect(dist::init_process_group(options).world_size() == 1 && options.token == "word");
  }

  for (const auto& options :
       both_ways<dist::DataParallelOptions>({1, true}, {.bucket_cap_mb = 1, .bf16_compression = true})) {
    nn::ModuleList<OneWeight> model;
    const Tensor shared = model.append(OneWeight(mine)).w;
    const Tensor local = model.append(OneWeight(mine)).w;
    dist::mark_local({local});
    const dist::DataParallel parallel(model, group, options);
    UserOptimizer optimizer(model);
    (mine * (shared + 2 * local)).sum().backward({.sync = true});
    optimizer.step();
    expect_values(cat({shared, local}), {1 - total / n, -mine});
  }

  training::Metric metric(group);
  metric.add(tensor({mine, mine}));
  metric.add(0.0, 2);
  const StateDict state = metric.state_dict();
  metric.reset();
  expect(metric.count() == 0);
  metric.load_state_dict(state);
  expect(metric.count() == 4 * n && metric.compute() == total / n / 2);
}

/// Overrides only what it must.
struct UserTracker : training::Tracker {
  void log(int64_t step, const std::map<std::string, double>& values) override {
    seen += printed(step) + "=" + printed(values.at("loss")) + " ";
  }
  void log_image(int64_t step, const std::string& name, const Tensor& image) override {
    seen += printed(step) + name + printed(image.numel()) + " ";
  }
  void log_text(int64_t step, const std::string& name, const std::string& text) override {
    seen += printed(step) + name + text + " ";
  }
  void log_config(const training::Config& config) override {
    seen += std::get<std::string>(config.at("name")) + " ";
  }
  std::string seen;
};

struct UserTrackerWithState : UserTracker {
  void flush() override { ++flushes; }
  StateDict state_dict() override { return {{"mark", tensor(mark)}}; }
  void load_state_dict(const StateDict& state) override { mark = state.at("mark").item<int>(); }
  int flushes = 0;
  int mark = 1;
};

void check_accelerator(const dist::ProcessGroup& group, const training::AcceleratorOptions& options,
                       const training::SaveOptions& save_options, const std::filesystem::path& folder) {
  training::Accelerator accelerator(options);
  expect(accelerator.device().is_cpu() && accelerator.group().rank() == group.rank());
  expect(accelerator.process_index() == group.rank() && accelerator.num_processes() == group.world_size());
  OneWeight model;
  UserOptimizer optimizer(model);
  UserTracker plain;
  UserTrackerWithState stateful;
  accelerator.prepare("model", model);
  accelerator.prepare("optimizer", optimizer);
  accelerator.prepare("plain", plain);
  accelerator.prepare("stateful", stateful);

  const amp::Autocast autocast = accelerator.autocast();
  expect_values(accelerator.grad(square(model.w), model.w), {4});
  expect_values(accelerator.grad(square(model.w), model.parameters())[0], {4});
  accelerator.backward((100 * model.w).sum());
  accelerator.zero_grad();
  accelerator.backward(model.w.sum());
  expect(!accelerator.sync_gradients());
  accelerator.backward((5 * model.w).sum(), {.weight = 3});
  expect(accelerator.sync_gradients());
  expect_values(accelerator.clip_grad_norm_(model.parameters(), 0.5), {(1 + 3 * 5) / 4.0});
  accelerator.step(optimizer);
  expect_values(model.w, {1.5});
  expect_values(accelerator.loss_scale(), {8});
  expect_alike(accelerator.gather_for_metrics(tensor({group.rank()})), arange(group.world_size()));

  accelerator.log_config({{"name", "run"}});
  accelerator.log({{"loss", tensor(0.5)}});
  accelerator.log({{"loss", 2}}, 7);
  accelerator.log_image("image", ones({2, 2}), 8);
  accelerator.log_text("text", "!", 9);
  expect(!accelerator.has_state(folder));
  const std::filesystem::path pruned = accelerator.save_state(folder);
  const std::filesystem::path save = accelerator.save_state(folder, save_options);
  accelerator.backward(model.w.sum(), {.sync = true});
  accelerator.step(std::vector<std::reference_wrapper<optim::Optimizer>>{optimizer});
  expect(accelerator.steps() == 2 && is_near(model.w.item(), 0.5) && accelerator.has_state(folder));
  stateful.mark = 2;
  accelerator.load_state(save);
  expect(accelerator.steps() == 1 && is_near(model.w.item(), 1.5) && !accelerator.should_stop());
  accelerator.wait_for_everyone(dist::Seconds(60));
  accelerator.end_training();
  expect(plain.seen == (accelerator.is_main_process() ? "run 1=0.5 7=2 8image4 9text! " : ""), plain.seen);
  if (accelerator.is_main_process()) expect(stateful.mark == 1 && stateful.flushes > 0 && !exists(pruned));
}

void check_sweep(const dist::ProcessGroup& group) {
  if (group.rank() == 0) {
    std::ofstream("sweep.yaml")
        << "method: grid\nparameters:\n  x: {values: [3, 1, 2, 0]}\n  kind: {value: a}\n";
  }
  int runs = 0;
  const training::TrialFunction function = [&](const training::Trial& trial,
                                               const dist::ProcessGroup& ranks) {
    ++runs;
    expect(trial.seed == 5 && is_directory(trial.folder) && trial.config.size() == 2);
    expect(ranks.rank() == group.rank() && trial.get<std::string>("kind") == "a" &&
           trial.get<bool>("b", true));
    if (trial.get<int64_t>("x") == 2) throw Error("two is refused");
    return training::TrialMetrics{{"loss", trial.get<double>("x") / 2}};
  };
  // The second sweep finds the first one's trials.
  const training::Config context = {{"data", true}};
  for (const auto& options : both_ways<training::SweepOptions>(
           {3, 5, {"x", "kind"}, {"loss"}, context, group, nullptr}, {.count = 3,
                                                                      .seed = 5,
                                                                      .parameters = {"x", "kind"},
                                                                      .metrics = {"loss"},
                                                                      .context = context,
                                                                      .group = group,
                                                                      .file = nullptr})) {
    const std::vector<training::TrialResult> ranking =
        training::run_sweep("sweep.yaml", "sweep", function, options);
    expect(runs == 3 && ranking.size() == 3 && ranking[0].trial.number == 1 && ranking[0].seconds >= 0);
    expect(ranking[0].metrics.at("loss") == 0.5 && mentions(ranking.back().error, "two is refused"));
  }
  const training::TrialResult result = {{1, context, 2, "folder"}, {}, "error", 3};
  expect(result.trial.folder == "folder" && result.seconds == 3);
}

}  // namespace

int main() {
  return status_of([] {
    const dist::ProcessGroup group = dist::init_process_group();
    if (group.rank() == 0) {
      check_optimizers();
      check_groups_and_schedules();
      check_mixed_precision();
      check_files();
    }
    check_loaders(group);
    check_collectives(group);
    check_accelerator(group, {DType::F16, 2, 3, Device(), group, {1, false}, {8, 100, true}, true}, {1},
                      "by_position");
    check_accelerator(group,
                      {.precision = DType::F16,
                       .accumulation_steps = 2,
                       .seed = 3,
                       .device = Device(),
                       .group = group,
                       .data_parallel = {.bucket_cap_mb = 1},
                       .scaler = {.init_scale = 8},
                       .catch_signals = true},
                      {.keep = 1}, "by_name");
    check_sweep(group);
    if (group.rank() == 0) std::cout << "ranks: " << group.world_size() << '\n';
  });
}
