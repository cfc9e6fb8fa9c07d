// The timed workloads. pytorch_workloads.py does the same work, with the same numbers of runs.

#include "workloads.h"

#include "encoder_decoder/model.h"
#include "gpt2.h"
#include "resnet.h"
#include "wgan_gp/wgan.h"

namespace bench {
namespace {

using namespace lockstep;

/// Low enough that no step of a workload overflows.
constexpr double kLossScale = 64;

/// A skipped step does less work, so its time must not be reported.
void require_no_skips(int64_t skips) {
  if (skips != 0) throw Error(std::to_string(skips) + " steps were skipped, so the timing is not valid");
}

/// Trains `model` on the same batch again and again. A GPU replays the step from its third run on.
void train(const Setup& setup, const nn::Module& model, const std::function<Tensor()>& loss) {
  optim::AdamW optimizer(model.parameters(), {.max_grad_norm = 1.0});
  amp::GradScaler scaler({.init_scale = kLossScale, .enabled = setup.precision == DType::F16});
  CudaGraph step(setup.device, [&](const std::vector<Tensor>& /*inputs*/) {
    amp::Autocast autocast(setup.precision);
    scaler.backward(loss());
    optimizer.step();
    optimizer.zero_grad();
    return std::vector<Tensor>();
  });
  setup.measure([&] { step(); });
  require_no_skips(optimizer.skipped_steps());
}

/// A loss that uses `param` as a layer would, which under autocast gives it a 16-bit copy.
Tensor loss_through(const Tensor& param) {
  const TensorOptions options = {.device = param.device()};
  const Tensor output = param.dim() == 2
                            ? linear(randn({1, param.size(1)}, options), param)
                            : linear(ones({1, 1}, options), zeros({param.size(0), 1}, options), param);
  // Large enough to be clipped, and small enough for fp16 at the first loss scale.
  return (output.to(DType::F32) * (5e-3 * randn(output.shape(), options))).sum();
}

void update(const Setup& setup, const std::vector<Shape>& shapes) {
  const Device device = setup.device;
  std::vector<Tensor> params;
  params.reserve(shapes.size());
  for (const Shape& shape : shapes) {
    params.push_back(randn(shape, {.device = device}).mul_(0.02).requires_grad_());
  }
  optim::AdamW optimizer(params, {.max_grad_norm = 1.0});
  amp::GradScaler scaler;
  {
    amp::Autocast autocast(DType::F16);
    Tensor loss = zeros({}, {.device = device});
    for (const Tensor& param : params) loss = loss + loss_through(param);
    scaler.backward(loss);
  }
  empty_cache(device);  // that backward only stands in for setting the gradients
  setup.measure([&] { scaler.step(optimizer); });
  require_no_skips(optimizer.skipped_steps());
}

void update_large(const Setup& setup) {
  constexpr int64_t kWidth = 768;
  std::vector<Shape> gpt2 = {{50257, kWidth}, {1024, kWidth}, kWidth, kWidth};
  for (int block = 0; block < 12; ++block) {
    gpt2.insert(gpt2.end(), 4, Shape(kWidth));
    for (const Shape& weight : {Shape{kWidth, 3 * kWidth}, Shape{kWidth, kWidth}, Shape{kWidth, 4 * kWidth},
                                Shape{4 * kWidth, kWidth}}) {
      gpt2.push_back(weight);
      gpt2.emplace_back(weight[1]);
    }
  }
  update(setup, gpt2);
}

void update_many(const Setup& setup) { update(setup, std::vector<Shape>(1000, Shape(1024))); }

void mlp_step(const Setup& setup) {
  const Device device = setup.device;
  nn::Sequential model(nn::Linear(100, 10), nn::ReLU(), nn::Linear(10, 1));
  model.to(device);
  const Tensor input = randn({32, 100}, {.device = device});
  const Tensor target = randn({32, 1}, {.device = device});
  train(setup, model, [&] { return mse_loss(model(input), target); });
}

void wgan_gp_iteration(const Setup& setup) {
  const Device device = setup.device;
  training::Accelerator accelerator({.precision = setup.precision,
                                     .device = device,
                                     .group = dist::ProcessGroup(),
                                     .scaler = {.init_scale = kLossScale}});
  wgan::Trainer trainer(accelerator, randint(0, 256, {1024, 1, 28, 28}, {.device = device}).to(DType::U8));
  wgan::Metrics metrics;
  setup.measure([&] { metrics = trainer.iterate(); });
  require_no_skips(metrics.skips.item<int64_t>());
}

void t5_step(const Setup& setup) {
  const Device device = setup.device;
  t5::Model model(t5::Config{});
  model.to(device);
  const Tensor source = randint(2, model.config.vocab_size, {8, 64}, {.device = device});
  const Tensor labels = randint(2, model.config.vocab_size, {8, 32}, {.device = device});
  train(setup, model, [&] { return model.loss(source, {}, labels); });
}

void train_gpt2(const Setup& setup, const gpt2::Config& config, int64_t batch, bool fused = false) {
  gpt2::Model model(config);
  model.to(setup.device);
  const Tensor ids = randint(0, config.vocabulary, {batch, config.context}, {.device = setup.device});
  const Tensor targets = randint(0, config.vocabulary, ids.shape(), {.device = setup.device});
  train(setup, model, [&] { return fused ? model.fused_loss(ids, targets) : model.loss(ids, targets); });
}

void gpt2_step(const Setup& setup) { train_gpt2(setup, {}, setup.device.is_cuda() ? 16 : 1); }

void gpt2_step_fused(const Setup& setup) { train_gpt2(setup, {}, setup.device.is_cuda() ? 16 : 1, true); }
void long_context(const Setup& setup) {
  const bool on_gpu = setup.device.is_cuda();
  train_gpt2(setup,
             {.vocabulary = 256, .context = on_gpu ? 16384 : 4096, .layers = 4, .heads = 4, .width = 256},
             on_gpu ? 4 : 1);
}

void train_resnet(const Setup& setup, resnet::Model model, bool fused = false) {
  model.to(setup.device);
  model.to(MemoryFormat::ChannelsLast);
  const int64_t batch = setup.device.is_cuda() ? 256 : 16;
  const Tensor images = randn({batch, 3, 224, 224}, {.device = setup.device}).to(MemoryFormat::ChannelsLast);
  const Tensor labels = randint(0, resnet::kClasses, {batch}, {.device = setup.device});
  train(setup, model, [&] { return cross_entropy(model(images, fused), labels); });
}

void resnet18_step(const Setup& setup) { train_resnet(setup, resnet::resnet18()); }
void resnet50_step(const Setup& setup) { train_resnet(setup, resnet::resnet50()); }
void resnet50_step_fused(const Setup& setup) { train_resnet(setup, resnet::resnet50(), /*fused=*/true); }

}  // namespace

const std::vector<Workload>& workloads() {
  static const std::vector<Workload> all = {
      {"update_large", update_large, {.warm_up = 3, .timed = 15}},
      {"update_many", update_many, {.warm_up = 20, .timed = 101}},
      {"mlp_step", mlp_step, {.warm_up = 100, .timed = 2001}},
      {"wgan_gp_iteration", wgan_gp_iteration, {.warm_up = 3, .timed = 9}},
      {"t5_step", t5_step, {.warm_up = 2, .timed = 7}},
      {"gpt2_step", gpt2_step, {.warm_up = 2, .timed = 5}},
      {"gpt2_step_fused", gpt2_step_fused, {.warm_up = 2, .timed = 5}},
      {"long_context", long_context, {.warm_up = 2, .timed = 5}},
      {"resnet18_step", resnet18_step, {.warm_up = 2, .timed = 5}},
      {"resnet50_step", resnet50_step, {.warm_up = 2, .timed = 5}},
      {"resnet50_step_fused", resnet50_step_fused, {.warm_up = 2, .timed = 5}}};
  return all;
}

int64_t count_fallbacks(const Run& run) {
  const Profiler profiler;
  run();
  int64_t count = 0;
  for (const OpProfile& op : profiler.ops()) count += op.fallbacks;
  return count;
}

}  // namespace bench
