// Uses the release's tensors, ops, autograd and layers, and checks them against arithmetic.
// It writes its files to the current folder.

#include <algorithm>
#include <numbers>

#include "expect.h"

using namespace lockstep;
using namespace held;

namespace {

Tensor one_to(int64_t count, const Shape& shape) { return arange(1.0, count + 1).view(shape); }
double logistic_of(double x) { return 1 / (1 + std::exp(-x)); }

void check_types() {
  expect(!std::string(LOCKSTEP_VERSION).empty());
  std::string names;
  for (const DType dtype :
       {DType::Bool, DType::U8, DType::I32, DType::I64, DType::F16, DType::BF16, DType::F32, DType::F64}) {
    names += printed(dtype) + (is_floating_point(dtype) ? "." : ":") + printed(element_size(dtype)) + " ";
    expect_values(ones({2}).to(dtype), {1, 1});
  }
  expect(names == "bool:1 u8:1 i32:4 i64:8 f16.2 bf16.2 f32.4 f64.8 ", names);

  Shape shape(std::vector<int64_t>{2, 1});
  shape[1] = 3;
  shape.push_back(4);
  expect(shape == Dims{2, 3, 4} && shape.numel() == 24 && shape.size() == 3 && printed(shape) == "[2, 3, 4]");
  expect(*shape.begin() == 2 && shape.end() - shape.begin() == 3 && Shape().empty() && Shape(5)[0] == 5);
  expect(Shape::kMaxRank >= 8 && Size2d(3).width == 3 && Size2d(3, 5).height == 3);
  const TensorOrScalar three = 3;
  expect(three.defined() && three.is_scalar() && three.integer() == 3 && three.real() == 3);
  expect(three.dtype() == DType::I64 && !three.tensor().defined() && !TensorOrScalar().defined());

  const Device cpu = Device::cpu();
  expect(cpu == Device("cpu") && cpu == Device(std::string("cpu")) && cpu == Device() &&
         printed(cpu) == "cpu");
  expect(cpu.is_cpu() && !cpu.is_cuda() && cpu.index() == -1);
  expect(Device::best().is_cuda() == (cuda_device_count() > 0));
  expect_refusal([] { return Device::cuda(cuda_device_count()); });
  expect_refusal<std::runtime_error>([] { return ones({2}) + ones({3}); });
  expect_refusal([] { throw OutOfMemoryError("full"); });
  set_num_threads(1);
  expect(get_num_threads() == 1);

  synchronize(cpu);
  empty_cache(cpu);
  reset_peak_memory_stats(cpu);
  const MemoryStats before = memory_stats();
  const Tensor block = empty({1000});
  expect(memory_stats(cpu).live_bytes >= before.live_bytes + 4000);
  expect(before.peak_bytes == before.live_bytes && MemoryStats{1, 2, 3}.cached_bytes == 3);
}

void check_creation() {
  for (const auto& options : both_ways<TensorOptions>(
           {DType::F64, "cpu", true}, {.dtype = DType::F64, .device = "cpu", .requires_grad = true})) {
    for (const Tensor& made :
         {empty({2}, options), zeros({2}, options), ones({2}, options), full({2}, 1, options),
          eye(2, options), arange(0, 2, 1, options), linspace(0, 1, 2, options), rand({2}, options),
          randn({2}, options), tensor(1.0, options), tensor({1.0, 2.0}, options)}) {
      expect(made.dtype() == DType::F64 && made.device().is_cpu() && made.requires_grad());
    }
  }
  const Tensor x = tensor(std::vector<int32_t>{1, 2});
  expect(x.dtype() == DType::I32 && tensor({1, 2}).dtype() == DType::I64 &&
         tensor(2.5).dtype() == DType::F32);
  expect_values(cat({zeros_like(x), ones_like(x), full_like(x, 7)}), {0, 0, 1, 1, 7, 7});
  expect_values(stack({zeros({2}), ones({2}), full({2}, 2.5)}, 1), {0, 1, 2.5, 0, 1, 2.5});
  expect_alike(eye(2), tensor({{1, 0}, {0, 1}}));
  expect_values(cat({arange(2), arange(5, 10, 4)}, 0), {0, 1, 5, 9});
  expect_values(linspace(0, 1, 3), {0, 0.5, 1});
}

void check_methods() {
  const Tensor x = one_to(6, {2, 3});
  expect(x.defined() && x.dim() == 2 && x.size(-1) == 3 && x.numel() == 6 && x.strides() == Shape{3, 1});
  expect(x.is_contiguous() && x.contiguous().is_same(x) && x.to(Device()).is_same(x) &&
         !x.clone().is_same(x));
  expect(x[1][2].item() == 6 && x[0][0].item<int>() == 1 && mentions(printed(x), "6") && x.name().empty());
  expect_values(x.transpose(0, 1).reshape({-1}), {1, 4, 2, 5, 3, 6});
  expect_values(x.permute({1, 0}).flatten(), {1, 4, 2, 5, 3, 6});
  expect(x.unsqueeze(0).expand({4, -1, -1}).flatten(0, 1).shape() == Shape{8, 3});
  expect(x.view({1, 6, 1}).squeeze().dim() == 1 && x.view({1, 6, 1}).squeeze(0).dim() == 2);
  expect_values(x.slice(1, 0, 3, 2), {1, 3, 4, 6});
  expect_values(x.slice(0, 1).select(1, -1), {6});
  expect_values(x.split(2, 1)[1], {3, 6});
  expect_values(x.chunk(2)[1], {4, 5, 6});
  expect_values(x.index_select(1, tensor({2, 0})), {3, 1, 6, 4});
  expect_values(x.gather(1, tensor({{2}, {0}})), {3, 4});

  expect_values(stack({x.sum(), x.mean(), x.var(), x.std(), x.norm(), x.amax(), x.amin()}),
                {21, 3.5, 3.5, std::sqrt(3.5), std::sqrt(91), 6, 1});
  expect_values(cat({x.sum({1}, true), x.mean(1, true), x.amax({1}, true), x.amin({1}, true)}, 1),
                {6, 2, 3, 1, 15, 5, 6, 4});
  expect_values(cat({x.var({0}, 0, true), x.std({0}, 0, true), x.norm(1, {0}, true)}),
                {2.25, 2.25, 2.25, 1.5, 1.5, 1.5, 5, 7, 9});
  expect_values(zeros({1, 4}).logsumexp({1}, true), {std::log(4)});
  expect_values(stack({x.argmax(), x.argmin(), x.argmax(1, true)[0][0], x.argmin(1)[1]}), {5, 0, 2, 0});
  expect_values(cat({(x > 4).any({1}, true), (x > 1).all({1}, true)}), {0, 1, 0, 1});

  const Tensor y = empty({2});
  expect_values(y.zero_().add_(5).sub_(1).mul_(tensor({1.0, 3.0})).div_(2).clamp_(3, 5), {3, 5});
  y.fill_(1) += 5;
  y -= 2;
  y *= 3;
  y /= 4;
  expect_values(y, {3, 3});
  expect_values(y.copy_(tensor({8, 9})), {8, 9});
}

void check_elementwise() {
  const double v = 0.75;
  const Tensor x = tensor(v);
  expect_values(stack({-x, x + 1, 1 - x, x * x, 3 / x, pow(x, 3), pow(2, x), maximum(x, 1), minimum(x, 1)}),
                {-v, 1.75, 0.25, v * v, 4, v * v * v, std::pow(2, v), 1, v});
  expect_values(stack({x == v, x != v, x < 1, x <= 0, x > 1, x >= v, isnan(x), isfinite(x)}),
                {1, 0, 1, 0, 0, 1, 0, 1});
  expect_values(stack({~(x > 0), (x > 0) & (x > 1), (x > 0) | (x > 1)}), {0, 0, 1});
  expect_values(stack({where(x > 1, x, 2), clamp(x, 1), clamp(x, {}, 0.5), lerp(x, 3 * x, 0.5)}),
                {2, 1, 0.5, 1.5});
  expect_values(stack({abs(-x), sign(-x), floor(x), ceil(x), round(x), square(x), reciprocal(x)}),
                {v, -1, 0, 1, 1, v * v, 1 / v});
  expect_values(stack({sqrt(x), rsqrt(x), exp(x), expm1(x), log(x), log1p(x), sin(x), cos(x), erf(x)}),
                {std::sqrt(v), 1 / std::sqrt(v), std::exp(v), std::expm1(v), std::log(v), std::log1p(v),
                 std::sin(v), std::cos(v), std::erf(v)});
  const std::vector<double> activated = {0,
                                         -0.01 * v,
                                         -0.5 * v,
                                         v * (1 + std::erf(v / std::sqrt(2))) / 2,
                                         v * logistic_of(v),
                                         logistic_of(v),
                                         std::tanh(v)};
  expect_values(stack({relu(-x), leaky_relu(-x), leaky_relu(-x, 0.5), gelu(x), silu(x), sigmoid(x), tanh(x)}),
                activated);
  expect_values(
      stack({nn::ReLU()(-x), nn::LeakyReLU()(-x), nn::LeakyReLU(0.5)(-x),
             nn::GELU({GeluApproximation::None})(x), nn::SiLU()(x), nn::Sigmoid()(x), nn::Tanh()(x)}),
      activated);
  expect_values(softplus(x), {std::log1p(std::exp(v))});
  for (const auto& options :
       both_ways<GeluOptions>({GeluApproximation::Tanh}, {.approximate = GeluApproximation::Tanh})) {
    expect_values(gelu(tensor(-2.0), options),
                  {-1 - std::tanh(std::sqrt(2 / std::numbers::pi) * (-2 - 0.044715 * 8))});
  }
}

void check_matrices_and_losses() {
  const Tensor x = one_to(4, {2, 2});
  expect_values(matmul(x, x), {7, 10, 15, 22});
  expect_values(linear(x, x, ones({2})) + linear(x, x), {11, 23, 23, 51});
  expect_values(cat({tril(x), triu(x, 1), masked_fill(x, x > 2, 9)}), {1, 0, 3, 4, 0, 2, 0, 0, 1, 2, 9, 9});
  expect_values(embedding(tensor({1, 0}), x, 0), {3, 4, 1, 2});
  const Tensor logits = log(tensor({{1.0, 3.0}, {1.0, 1.0}}));
  expect_values(softmax(logits, 1), {0.25, 0.75, 0.5, 0.5});
  expect_values(exp(log_softmax(logits, -1)), {0.25, 0.75, 0.5, 0.5});

  // With a scale of 0 the scores are the bias, and the mask's 0 leaves them so.
  const Tensor bias = log(tensor({1.0, 3.0}));
  for (const auto& options : both_ways<AttentionOptions>(
           {zeros({2}), 0.0, true, 0.0, bias},
           {.attn_mask = zeros({2}), .dropout_p = 0, .is_causal = true, .scale = 0.0, .bias = bias})) {
    expect_values(scaled_dot_product_attention(x, x, x, options), {1, 2, 2.5, 3.5});
  }

  expect_values(mse_loss(x, 2 * x), {7.5});
  for (const auto& options : both_ways<MseLossOptions>({Reduction::None}, {.reduction = Reduction::None})) {
    expect_values(mse_loss(x, 2 * x, options), {1, 4, 9, 16});
  }
  expect_values(cross_entropy(logits, tensor({0, -100})), {std::log(4)});
  const Tensor twos = full({2}, 2.0);
  for (const auto& options : both_ways<CrossEntropyOptions>(
           {twos, 7, Reduction::Sum, 0.2},
           {.weight = twos, .ignore_index = 7, .reduction = Reduction::Sum, .label_smoothing = 0.2})) {
    expect_values(cross_entropy(logits, tensor({0, 7}), options),
                  {-2 * (0.9 * std::log(0.25) + 0.1 * std::log(0.75))});
  }
  for (const auto& options :
       both_ways<BceWithLogitsOptions>({twos, Reduction::Mean, twos},
                                       {.weight = twos, .reduction = Reduction::Mean, .pos_weight = twos})) {
    expect_values(binary_cross_entropy_with_logits(zeros({2}), tensor({0.0, 1.0}), options),
                  {3 * std::log(2)});
  }
}

void check_images() {
  const Tensor x = one_to(9, {1, 1, 3, 3});
  const Tensor pair = cat({x, x}, 1);
  // Each window holds the corners of a 3 x 3 square of the padded image, so it sees only the centre.
  const std::vector<double> centres(8, 5);
  for (const auto& options :
       both_ways<Conv2dFuncOptions>({2, 1, 2, 2}, {.stride = 2, .padding = 1, .dilation = 2, .groups = 2})) {
    expect_values(conv2d(pair, ones({2, 1, 2, 2}), zeros({2}), options), centres);
  }
  for (const auto& options : both_ways<nn::Conv2dOptions>(
           {2, 1, 2, 2, false}, {.stride = 2, .padding = 1, .dilation = 2, .groups = 2, .bias = false})) {
    const nn::Conv2d layer(2, 2, {2, 2}, options);
    nn::init::ones_(layer.weight);
    expect_values(layer(pair), centres);
    expect(!layer.bias.defined());
  }
  // Pixels land 2 apart and taps 4 apart. Padding crops the first row and column, where a pixel would be.
  const Tensor line = tensor({0.0, 1.0, 0.0, 1.0, 0.0, 1.0});
  const Tensor lattice = (line.view({6, 1}) * line).expand({1, 2, 6, 6});
  for (const auto& options : both_ways<ConvTranspose2dFuncOptions>(
           {2, 1, 1, 2, 4}, {.stride = 2, .padding = 1, .output_padding = 1, .groups = 2, .dilation = 4})) {
    expect_alike(conv_transpose2d(ones({1, 2, 2, 2}), ones({2, 1, 2, 2}), {}, options), lattice);
  }
  for (const auto& options : both_ways<nn::ConvTranspose2dOptions>(
           {2, 1, 1, 2, true, 4},
           {.stride = 2, .padding = 1, .output_padding = 1, .groups = 2, .bias = true, .dilation = 4})) {
    const nn::ConvTranspose2d layer(2, 2, 2, options);
    nn::init::ones_(layer.weight);
    nn::init::constant_(layer.bias, 3);
    expect_alike(layer(ones({1, 2, 2, 2})), lattice + 3);
  }
  for (const auto& options :
       both_ways<MaxPool2dOptions>({2, 1, 2}, {.stride = 2, .padding = 1, .dilation = 2})) {
    expect_values(cat({max_pool2d(x, 2, options), nn::MaxPool2d(2, options)(x)}), centres);
  }
  for (const auto& options : both_ways<AvgPool2dOptions>({3, 1}, {.stride = 3, .padding = 1})) {
    expect_values(4 * avg_pool2d(x, 2, options), {1, 3, 7, 9});
    expect_values(4 * nn::AvgPool2d(2, options)(x), {1, 3, 7, 9});
  }
  expect(nn::Flatten()(x).shape() == Shape{1, 9} && nn::Flatten(0, 2)(x).shape() == Shape{3, 3});
}

// Each row and column of x has a mean of 0 and a variance of 1, so an eps of 3 halves it.
void check_normalization() {
  const Tensor x = tensor({{1.0, -1.0}, {-1.0, 1.0}});
  const Tensor fours = full({2}, 4.0);
  expect_alike(layer_norm(x, {2}, fours, fours, 3), 2 * x + 4);
  expect_alike(group_norm(x, 1, fours, fours, 3), 2 * x + 4);
  expect_alike(rms_norm(x, {2}, fours, 3), 2 * x);
  const Tensor count = tensor(0);
  for (const auto& options : both_ways<BatchNormFuncOptions>(
           {true, 0.5, 3, count},
           {.training = true, .momentum = 0.5, .eps = 3, .num_batches_tracked = count})) {
    const Tensor running = ones({2});
    expect_alike(batch_norm(x, running, ones({2}), fours, fours, options), 2 * x + 4);
    expect_values(running, {0.5, 0.5});
  }
  expect_values(count, {2});
  for (const auto& options : both_ways<nn::BatchNormOptions>(
           {3, 0.5, false, true},
           {.eps = 3, .momentum = 0.5, .affine = false, .track_running_stats = true})) {
    const nn::BatchNorm1d flat(2, options);
    const nn::BatchNorm& layer = flat;
    expect_alike(layer(x + 2), x / 2);
    expect_values(cat({layer.running_mean, layer.running_var}), {1, 1, 1.5, 1.5});
    expect(layer.num_batches_tracked.item() == 1 && !layer.weight.defined() && !layer.bias.defined());
    expect_alike(nn::BatchNorm2d(2, options)(x.view({2, 2, 1, 1})).squeeze(), x / 2);
  }
  for (const auto& options : both_ways<nn::GroupNormOptions>({3, false}, {.eps = 3, .affine = false})) {
    const nn::GroupNorm layer(1, 2, options);
    expect_alike(layer(x), x / 2);
    expect(!layer.weight.defined() && !layer.bias.defined());
  }
  for (const auto& options : both_ways<nn::LayerNormOptions>(
           {3, true, false}, {.eps = 3, .elementwise_affine = true, .bias = false})) {
    const nn::LayerNorm layer({2}, options);
    expect_alike(layer(x), x / 2);
    expect(layer.weight.defined() && !layer.bias.defined());
  }
  for (const auto& options :
       both_ways<nn::RMSNormOptions>({3, false}, {.eps = 3, .elementwise_affine = false})) {
    const nn::RMSNorm layer({2}, options);
    expect_alike(layer(x), x / 2);
    expect(!layer.weight.defined());
  }
}

// The margins are over six standard errors of 10,000 draws.
void expect_moments(const Tensor& draws, double mean, double deviation, const Line& line = Line::current()) {
  const Tensor values = draws.detach().to(DType::F64);
  expect(std::abs(values.mean().item() - mean) < 0.07 * deviation, "the mean", line);
  expect(std::abs(values.std().item() - deviation) < 0.07 * deviation, "the deviation", line);
}

void check_random() {
  manual_seed(5);
  const Tensor first = rand({4});
  Generator generator(5);
  const StateDict start = generator.state_dict();
  for (int i = 0; i < 2; ++i) {
    const GeneratorGuard guard(generator);
    expect_alike(rand({4}), first);
    expect(default_generator().state_dict().at("seed").item() == 5);
    generator.load_state_dict(start);
  }
  const Tensor w = empty({50, 200});
  const double unit = std::sqrt(1.0 / 12);
  expect_moments(rand_like(w), 0.5, unit);
  expect_moments(randn_like(w) + randn({50, 200}), 0, std::sqrt(2));
  expect_moments(randint(2, 4, {10000}), 2.5, 0.5);
  expect_moments(multinomial(tensor({0.0, 1.0, 1.0}), 10000, true), 1.5, 0.5);
  expect_moments(dropout(ones_like(w)), 1, 1);
  expect_moments(nn::Dropout(0.2)(ones_like(w)), 1, 0.5);
  expect_alike(dropout(first, 0.5, false), first);
  expect_moments(w.uniform_(1, 3), 2, 2 * unit);
  expect_moments(w.normal_(1, 3), 1, 3);
  expect_moments(nn::init::uniform_(w, 1, 3), 2, 2 * unit);
  expect_moments(nn::init::normal_(w, 1, 3), 1, 3);
  expect_moments(nn::init::xavier_uniform_(w, 2), 0, 2 * std::sqrt(2.0 / 250));
  expect_moments(nn::init::xavier_normal_(w), 0, std::sqrt(2.0 / 250));
  expect_moments(nn::init::kaiming_uniform_(w, 1), 0, std::sqrt(1.0 / 200));
  expect_moments(nn::init::kaiming_normal_(w), 0, std::sqrt(2.0 / 200));
  std::vector<int64_t> order = randperm(4).to_vector<int64_t>();
  std::sort(order.begin(), order.end());
  expect(order == std::vector<int64_t>{0, 1, 2, 3});
}

void check_autograd() {
  const Tensor x = tensor({1.0, 2.0}).requires_grad_();
  const Tensor other = ones({2}, {.requires_grad = true});
  const Tensor twos = full({2}, 2.0);
  const Tensor y = x * x * other;
  for (const auto& options : both_ways<BackwardOptions>(
           {twos, true, {x}, 3, false},
           {.gradient = twos, .retain_graph = true, .inputs = {x}, .weight = 3, .sync = false})) {
    y.backward(options);
    expect_values(x.grad(), {4, 8});
    expect(!other.grad().defined());
  }
  x.set_grad({});
  const Tensor cube = custom_op(
      "cube", {x}, [](const std::vector<Tensor>& in) { return pow(in[0], 3); },
      [](const BackwardContext& c) {
        expect(c.needs_input_grad[0] && c.output.defined());
        return std::vector{3 * square(c.inputs[0]) * c.grad_output};
      });
  expect(BackwardContext{x, {x}, other, {true}}.output.is_same(other));
  for (const auto& options : both_ways<GradOptions>(
           {twos, true, true, true},
           {.grad_output = twos, .retain_graph = true, .create_graph = true, .allow_unused = true})) {
    const std::vector<Tensor> slopes = grad(cube, {x, other}, options);
    expect(!slopes[1].defined());
    expect_values(grad(slopes[0].sum(), x, {.retain_graph = true}), {12, 24});
  }
  int recomputed = 0;
  const auto scaled_square = [&](const Tensor& input, double factor) {
    recomputed += is_recomputing() ? 1 : 0;
    return square(input * factor);
  };
  checkpoint(scaled_square, x, 2.0).sum().backward();
  expect_values(x.grad(), {8, 16});
  expect(recomputed == 1 && is_grad_enabled() && !x.detach().requires_grad());
  const NoGrad no_grad;
  expect(!is_grad_enabled() && !(x * 2).requires_grad());
}

void check_tools() {
  const Tensor x = one_to(4, {2, 2});
  expect_refusal([&] {
    const DetectAnomaly detect(true);
    return log(-x);
  });
  const CudaGraph::Function doubled = [](const std::vector<Tensor>& in) { return std::vector{2 * in[0]}; };
  CudaGraph graph(Device(), doubled);
  expect_values(graph({x})[0], {2, 4, 6, 8});
  graph.reset();
  expect(graph.replays() == 0);
  for (const auto& options : both_ways<ProfilerOptions>({100}, {.max_trace_events = 100})) {
    Profiler profiler(options);
    {
      const ProfilerRange range("my range");
      matmul(x, x);
    }
    profiler.stop();
    profiler.save_trace("trace.json");
    const OpProfile op = profiler.ops().at(0);
    expect(op.name == "matmul" && op.calls > 0 && op.host_seconds >= 0 && op.device_seconds == 0);
    expect(mentions(profiler.table(), "matmul") && mentions(contents_of("trace.json"), "my range"));
  }
  expect(OpProfile{"op", 1, 2, 3}.device_seconds == 3);
  save_safetensors({{"x", x}}, "x.safetensors", {{"author", "a user"}});
  expect_alike(load_safetensors("x.safetensors", Device()).at("x"), x);
  expect(mentions(contents_of("x.safetensors"), "a user"));
}

struct UserNet : nn::Module {
  nn::Linear& hidden = child("hidden", nn::Linear(2, 2));
  Tensor& gain = parameter("gain", full({2}, 2.0));
  Tensor& shift = buffer("shift", ones({2}));
  Tensor operator()(const Tensor& x) const { return gain * hidden(x) + shift; }
};

void check_modules() {
  const Tensor x = one_to(2, {1, 2});
  UserNet net;
  for (const auto& options : both_ways<nn::LoadOptions>({false}, {.strict = false})) {
    net.load_state_dict({{"hidden.weight", eye(2)}, {"hidden.bias", ones({2})}}, options);
  }
  expect_refusal([&] { net.load_state_dict({}); });
  expect_values(net(x), {5, 7});
  expect(net.parameters().size() == 3 && net.buffers().size() == 1 && net.state_dict().size() == 4);
  expect(net.hidden.weight.name() == "hidden.weight");
  net(x).sum().backward();
  expect_values(net.gain.grad(), {2, 3});
  net.zero_grad();
  net.eval();
  expect(!net.gain.grad().defined() && !net.is_training());
  net.train(true);
  net.freeze();
  expect(!net.is_training() && !net(x).requires_grad());
  net.unfreeze();
  net.to(Device());
  net.to(DType::F64);
  expect(net.is_training() && net.shift.dtype() == DType::F64);

  nn::ModuleList<nn::Linear> list;
  for (const auto& options : both_ways<nn::LinearOptions>({false}, {.bias = false})) {
    nn::init::ones_(list.append(nn::Linear(2, 2, options)).weight);
  }
  Tensor y = x;
  for (const nn::Linear& layer : list) y = layer(y);
  expect_values(y, {6, 6});
  expect(list.size() == 2 && !list[-1].bias.defined() && list.begin() != list.end());
  nn::Sequential layers(nn::LeakyReLU(0.5), nn::Flatten());
  nn::init::ones_(layers.append(nn::Linear(2, 1, {.bias = false})).weight);
  expect_values(layers(-x), {-1.5});
  expect(layers.state_dict().contains("2.weight"));
  for (const auto& options : both_ways<nn::EmbeddingOptions>({1}, {.padding_idx = 1})) {
    const nn::Embedding table(3, 2, options);
    expect_alike(table(tensor({2, 1})), stack({table.weight[2], zeros({2})}));
  }
}

// With parameters of 0 all scores are equal, so the keys that are not masked share the weight equally.
void check_attention_layer() {
  for (const auto& options :
       both_ways<nn::MultiheadAttentionOptions>({0.0, true, true, true, 3, 5, true}, {.dropout = 0,
                                                                                      .bias = true,
                                                                                      .add_bias_kv = true,
                                                                                      .add_zero_attn = true,
                                                                                      .kdim = 3,
                                                                                      .vdim = 5,
                                                                                      .batch_first = true})) {
    const nn::MultiheadAttention layer(4, 2, options);
    for (const Tensor& part :
         {layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight, layer.in_proj_bias, layer.bias_k})
      nn::init::zeros_(part);
    nn::init::ones_(layer.bias_v);
    nn::init::ones_(layer.out_proj.weight);
    const nn::AttentionResult result = layer(ones({1, 1, 4}), ones({1, 2, 3}), ones({1, 2, 5}));
    expect_values(result.weights, {0.25, 0.25, 0.25, 0.25});
    expect_values(result.output, {1, 1, 1, 1});
  }
  const nn::MultiheadAttention layer(2, 1);
  nn::init::zeros_(layer.in_proj_weight);
  const Tensor x = ones({3, 2});
  const Tensor padding = tensor({false, true, false});
  for (const auto& options : both_ways<nn::MultiheadAttentionCallOptions>(
           {padding, true, zeros({3, 3}), false, true}, {.key_padding_mask = padding,
                                                         .need_weights = true,
                                                         .attn_mask = zeros({3, 3}),
                                                         .average_attn_weights = false,
                                                         .is_causal = true})) {
    const auto [output, weights] = layer(x, x, x, options);
    expect_alike(weights, tensor({{1.0, 0.0, 0.0}, {1.0, 0.0, 0.0}, {0.5, 0.0, 0.5}}).unsqueeze(0));
    expect_alike(output, zeros_like(x));
  }
}

}  // namespace

int main() {
  return status_of([] {
    check_types();
    check_creation();
    check_methods();
    check_elementwise();
    check_matrices_and_losses();
    check_images();
    check_normalization();
    check_random();
    check_autograd();
    check_tools();
    check_modules();
    check_attention_layer();
  });
}
