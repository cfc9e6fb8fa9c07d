// What this release added to <lockstep/lockstep.h>, but for images. It takes any number of ranks.

#include "../0.1.0/expect.h"
#include "headers.h"

using namespace lockstep;
using namespace held;

namespace {

using Tensors = std::vector<Tensor>;

Tensor row(const std::vector<double>& values) { return tensor(values).to(DType::F32); }
Tensor ids(const std::vector<int64_t>& values) { return tensor(values); }

void check_ops() {
  const Tensor x = row({3, 1, 2});
  const Tensor twice = ids({0, 0, 2});
  expect_values(cat({scatter(x, 0, twice, x * 2), scatter(x, 0, twice, 7)}), {2, 1, 4, 7, 1, 7});
  expect_values(cat({scatter_add(x, 0, twice, x), index_add(x, 0, twice, x)}), {7, 1, 4, 7, 1, 4});
  for (const auto& o : both_ways<IndexAddOptions>({2}, {.alpha = 2}))
    expect_values(index_add(x, 0, twice, x, o), {11, 1, 6});
  expect_values(cat({one_hot(ids({1})), one_hot(ids({0}), 3), nonzero(twice)}, 1), {0, 1, 1, 0, 0, 2});
  expect_values(cat({masked_select(x, x > 1), einsum("i,i->", {x, x}).view({1})}), {3, 2, 14});
  for (const auto& o : both_ways<PadOptions>({PadMode::Constant, 7}, {.mode = PadMode::Constant, .value = 7}))
    expect_values(pad(x, {1, -1}, o), {7, 3, 1});
  expect_values(
      cat({pad(x, {1, -2}), pad(x, {1, 0}, {PadMode::Reflect}), pad(x, {0, 1}, {PadMode::Replicate})}),
      {0, 3, 1, 3, 1, 2, 3, 1, 2, 2});
  expect_values(cat({flip(x, {0}), roll(x, {1}), roll(x, {2}, {0})}), {2, 1, 3, 2, 3, 1, 1, 2, 3});
  expect_values(cat({repeat(x, {2}), repeat_interleave(x, 2)}), {3, 1, 2, 3, 1, 2, 3, 3, 1, 1, 2, 2});
  expect_values(cat({repeat_interleave(x, twice, 0), cumsum(x, 0), cumprod(x, 0)}), {2, 2, 3, 4, 6, 3, 3, 6});
  expect_values(cat({sort(x).values, topk(x, 1).values, x.prod({0}, true)}), {1, 2, 3, 3, 6});
  for (const auto& o : both_ways<SortOptions>({true}, {.descending = true}))
    expect_values(cat({sort(x, 0, o).indices, argsort(x, 0, o), argsort(x)}), {0, 2, 1, 0, 2, 1, 1, 2, 0});
  for (const auto& o : both_ways<TopkOptions>({false}, {.largest = false}))
    expect_values(topk(x, 2, 0, o).values, {1, 2});
  const auto [least, place] = ValuesAndIndices(x.min(0, true));
  expect_values(stack({least[0], x.max(0).values, x.prod(), x.unbind()[2], x.unbind(0)[0]}), {1, 3, 6, 2, 3});
  expect_values(place, {1});

  const Tensor pair = row({3, 4}).view({1, 2});
  expect_values(cat({normalize(pair)[0], cosine_similarity(pair, flip(pair, {1}))}), {0.6, 0.8, 0.96});
  for (const auto& o : both_ways<NormalizeOptions>({1, 0, 5}, {.p = 1, .dim = 0, .eps = 5}))
    expect_values(normalize(x, o), {0.5, 1.0 / 6, 1.0 / 3});
  for (const auto& o : both_ways<CosineSimilarityOptions>({0, 10}, {.dim = 0, .eps = 10}))
    expect_values(cosine_similarity(x, x, o), {0.14});
  const auto [output, sum] = AddNormResult(add_layer_norm(pair, pair, {2}, row({2, 2}), row({1, 1}), 3));
  expect_values(cat({output, sum, add_layer_norm(pair, pair, {2}).output}), {0, 2, 6, 8, -1, 1});
  expect_values(
      cat({add_rms_norm(pair, pair, {2}, row({5, 5}), 50).output, add_rms_norm(pair, pair, {2}).sum}),
      {3, 4, 6, 8});
  expect_values(batch_norm_relu(pair, -pair, zeros({2}), ones({2}), row({4, 1}), ones({2}), {.eps = 3}),
                {4, 0});
  expect_values(batch_norm_relu(pair, {}, zeros({2}), ones({2})), {3, 4});
  expect_values(cat({linear_gelu(pair, pair), linear_gelu(pair, pair, row({-25}), GeluOptions{})}), {25, 0});

  // A quarter turn, and then equal scores, which give the mean of the values that a query sees.
  const Tensor four = row({1, 2, 3, 4});
  expect_values(rotary_embedding(four, zeros({2}), ones({2})), {-3, -4, 1, 2});
  for (const auto& o : both_ways<RotaryEmbeddingOptions>({true}, {.interleaved = true}))
    expect_values(rotary_embedding(four, zeros({2}), ones({2}), o), {-2, 1, -4, 3});
  const Tensor values = arange(6.0).view({2, 3, 1});
  for (const auto& o : both_ways<AttentionOptions>({{}, 0, false, 1, {}, true, true},
                                                   {.enable_gqa = true, .causal_lower_right = true}))
    expect_values(scaled_dot_product_attention(zeros({4, 2, 1}), values, values, o),
                  {0.5, 1, 0.5, 1, 3.5, 4, 3.5, 4});
  expect(!AttentionOptions{{}, 0, false, 1, {}, true}.causal_lower_right);

  const Tensor image = pair.view({1, 1, 1, 2});
  expect_values(adaptive_avg_pool2d(image, {1, 3}), {3, 3.5, 4});
  for (const auto& o : both_ways<InterpolateOptions>(
           {Size2d{1, 5}, {}, InterpolateMode::Bilinear, true},
           {.size = Size2d{1, 5}, .mode = InterpolateMode::Bilinear, .align_corners = true}))
    expect_values(interpolate(image, o), {3, 3.25, 3.5, 3.75, 4});
  expect_values(nn::Upsample({.scale_factor = 2, .mode = InterpolateMode::Nearest})(image),
                {3, 3, 4, 4, 3, 3, 4, 4});

  // Each of four channels holds 1 to 5, and is a group.
  const Tensor lines = repeat(arange(1.0, 6.0), {4, 1});
  const Tensor taps = ones({4, 1, 2});
  expect_values(cat({conv1d(pair, pair.view({1, 1, 2})), conv_transpose1d(pair, ones({1, 1, 2}))}, 1),
                {25, 3, 7, 4});
  for (const auto& o :
       both_ways<Conv1dFuncOptions>({2, 1, 3, 4}, {.stride = 2, .padding = 1, .dilation = 3, .groups = 4}))
    expect_values(conv1d(lines, taps, ones({4}), o)[3], {4, 8});
  for (const auto& o : both_ways<nn::Conv1dOptions>(
           {2, 1, 3, 4, false}, {.stride = 2, .padding = 1, .dilation = 3, .groups = 4, .bias = false})) {
    const nn::Conv1d layer(4, 4, 2, o);
    nn::init::ones_(layer.weight);
    expect_values(layer(lines)[3], {3, 7});
    expect(!layer.bias.defined() && nn::Conv1d(1, 1, 1).bias.defined());
  }
  for (const auto& o : both_ways<ConvTranspose1dFuncOptions>(
           {3, 2, 1, 4, 5}, {.stride = 3, .padding = 2, .output_padding = 1, .groups = 4, .dilation = 5}))
    expect_values(conv_transpose1d(lines.slice(1, 0, 2), taps, ones({4}), o)[3], {1, 3, 1, 2, 1, 1});
}

void check_losses() {
  const Tensor x = row({1, 4});
  const Tensor zero = zeros({2});
  constexpr Reduction kSum = Reduction::Sum;
  expect_values(stack({l1_loss(x, zero), smooth_l1_loss(x, zero), huber_loss(x, zero)}), {2.5, 2, 2});
  for (const auto& o : both_ways<L1LossOptions>({kSum}, {.reduction = kSum}))
    expect_values(l1_loss(x, zero, o), {5});
  for (const auto& o : both_ways<SmoothL1LossOptions>({kSum, 2}, {.reduction = kSum, .beta = 2}))
    expect_values(smooth_l1_loss(x, zero, o), {3.25});
  for (const auto& o : both_ways<HuberLossOptions>({kSum, 2}, {.reduction = kSum, .delta = 2}))
    expect_values(huber_loss(x, zero, o), {6.5});
  expect_values(stack({kl_div(-x, ones({2})), nll_loss(-x.view({1, 2}), ids({1}))}), {2.5, 4});
  for (const auto& o : both_ways<KLDivOptions>({Reduction::BatchMean, true},
                                               {.reduction = Reduction::BatchMean, .log_target = true}))
    expect_values(kl_div(-x.view({1, 2}), zeros({1, 2}), o), {5});
  for (const auto& o :
       both_ways<NllLossOptions>({x, 0, kSum}, {.weight = x, .ignore_index = 0, .reduction = kSum}))
    expect_values(nll_loss(-stack({x, x}), ids({0, 1}), o), {16});
  expect_values(linear_cross_entropy(eye(2), ones({2, 2}), ids({0, 1})), {std::log(2)});
  expect_values(linear_cross_entropy(eye(2), ones({2, 2}), ids({0, 1}), {.reduction = kSum}, log(x)),
                {std::log(5 * 1.25)});
}

void check_own_ops() {
  const amp::AllowTF32 allowed;
  const amp::AllowTF32 forbidden(false);
  std::array<float, 4> memory = {1, 2, 3, 4};
  int deleted = 0;
  const BlobDeleter deleter = [&](void* /*data*/) { ++deleted; };
  from_blob(memory.data(), {4}).data_ptr<float>()[0] = 5;
  expect_values(from_blob(memory.data(), {2}, Shape{2}), {5, 3});
  expect_values(from_blob(memory.data(), {2}, {3}, deleter, {.device = Device()}), {5, 4});
  expect(from_blob(memory.data(), {4}, deleter).const_data_ptr<float>() == memory.data());
  const Tensor untyped = from_blob(static_cast<void*>(memory.data()), {4}, {.dtype = DType::F32});
  expect(deleted == 2 && untyped.data_ptr() == untyped.const_data_ptr());
  expect_refusal([] { return current_stream(Device()); });

  const Tensor x = row({3}).requires_grad_();
  const auto forward = [](const Tensors& in, ForwardContext& context) {
    context.save_for_backward({2 * in[0]});
    return Tensors{square(in[0]), context.saved_tensors[0] + 1};
  };
  const Tensors outputs = custom_op("two", {x}, forward, [](const BackwardContext& c) {
    expect_values(cat({c.loss_scale.view({1}), c.outputs[0], c.outputs[1]}), {1, 9, 7});
    return Tensors{c.grad_outputs[0] * c.saved_tensors[0] + c.grad_outputs[1] * 2};
  });
  expect_values(grad((outputs[0] + 10 * outputs[1]).sum(), x), {26});
  const BackwardContext c = {{}, {}, {}, {}, x, {x}, {x, x}, {x, x, x}};
  expect(c.loss_scale.defined() && c.grad_outputs.size() == 1 && c.outputs.size() == 2);
  expect(OpProfile{"op", 1, 2, 3, 4}.fallbacks == 4 && OpProfile{.fallbacks = 4}.calls == 0);
}

void check_modules() {
  const nn::SkipInit skip;
  nn::Sequential model(nn::Conv2d(2, 2, 1, {.bias = false}), nn::Identity());
  const nn::NamedTensors named = model.named_parameters();
  expect(named.at(0).first == "0.weight" && isnan(named[0].second).all().item<bool>() &&
         !printed(model).empty());
  const auto [missing, unexpected] = model.load_state_dict({{"other", ones({1})}}, {.strict = false});
  expect(missing == std::vector<std::string>{"0.weight"} && unexpected == std::vector<std::string>{"other"});
  expect(nn::IncompatibleKeys{.missing_keys = {"a"}, .unexpected_keys = {}}.missing_keys.size() == 1);
  nn::init::ones_(named[0].second);
  const Tensor x = ones({1, 2, 1, 2});
  model.to(MemoryFormat::ChannelsLast);
  expect(model(x).is_contiguous(MemoryFormat::ChannelsLast) &&
         !x.to(MemoryFormat::ChannelsLast).is_contiguous() &&
         model(x).contiguous(MemoryFormat::Contiguous).is_contiguous());
  const nn::ForwardHook add = [](const Tensor& input, const Tensor& output) { return output + 10 * input; };
  const nn::RemovableHandle handle = model.named_modules().at(1).second->register_forward_hook(add);
  double seen = 0;
  model.register_forward_hook(
      [&](const Tensor& /*in*/, const Tensor& out) { seen += out.mean().item<double>(); });
  model(x);
  handle.remove();
  model(x);
  expect(seen == 12 + 2);
  nn::BatchNorm2d norm(2);
  expect_values(norm.with_relu(x, x) + norm.with_relu(x), {1, 1, 1, 1});
  expect(norm.named_buffers().at(0).first == "running_mean");

  // With weights of 0 every gate is a half, so each step halves the state.
  for (const auto& o : both_ways<nn::RNNOptions>(
           {2, false, true, 0.5, true},
           {.num_layers = 2, .bias = false, .batch_first = true, .dropout = 0.5, .bidirectional = true})) {
    const nn::LSTM lstm(1, 1, o);
    const nn::GRU gru(1, 1, o);
    for (const nn::RNNBase* net : std::vector<const nn::RNNBase*>{&lstm, &gru}) {
      expect(net->parameters().size() == 8 && net->state_dict().contains("weight_hh_l1_reverse"));
      for (const Tensor& weight : net->parameters()) nn::init::zeros_(weight);
    }
    const Tensor start = ones({4, 1, 1});
    for (const auto& in : both_ways<nn::RNNInputs>({-start, start, ids({2})},
                                                   {.h_0 = -start, .c_0 = start, .lengths = ids({2})})) {
      const nn::LSTMResult a = lstm(ones({1, 3, 1}), in);
      const nn::GRUResult b = gru(ones({1, 3, 1}), {.h_0 = in.h_0, .lengths = in.lengths});
      expect_values(cat({a.c_n[0][0], a.h_n[0][0], a.output[0][2]}), {0.25, std::tanh(0.25) / 2, 0, 0});
      expect_values(cat({b.h_n[0][0], b.output[0][0]}), {-0.25, -0.5, -0.25});
    }
  }
}

class OwnOptimizer : public optim::Optimizer {
 public:
  OwnOptimizer(const std::vector<optim::ParamGroup>& groups, const optim::OptimizerOptions& options)
      : Optimizer("Own", {"total"}, groups, options) {}

  Tensor updates = zeros({});

 private:
  void update(const optim::ParamUpdate& s) const override {
    expect(s.betas[1] == 0.2 && s.eps == 0.3 && s.momentum == 0.4 && s.weight_decay == 0.5);
    updates.add_(1);
    s.param.sub_(s.lr * s.state.at("total").add_(s.grad * s.step.to(DType::F32)));
  }
};

/// A weight of 1 after a step with a gradient of 4.
template <class Optimizer, class Options>
Tensor after_a_step(const Options& options) {
  const Tensor weight = ones({1, 1}).requires_grad_();
  Optimizer optimizer(std::vector<optim::ParamGroup>{{.params = {weight}}}, options);
  (4 * weight).sum().backward();
  optimizer.step();
  expect(options.max_consecutive_skips == 7);
  return weight;
}

void check_optimizers() {
  using namespace optim;
  // The gradient is clipped to 2, and the first rate is 0.1.
  const Schedule half = {.decay = Decay::OneCycle, .total_steps = 10, .div_factor = 2};
  for (const auto& o : both_ways<OptimizerOptions>({0.2, {0.1, 0.2}, 0.3, 0.4, 0.5, 2, half, 7, {1}},
                                                   {.lr = 0.2,
                                                    .betas = {0.1, 0.2},
                                                    .eps = 0.3,
                                                    .momentum = 0.4,
                                                    .weight_decay = 0.5,
                                                    .max_grad_norm = 2,
                                                    .schedule = half,
                                                    .max_consecutive_skips = 7,
                                                    .constants = {1}}))
    expect_values(after_a_step<OwnOptimizer>(o), {0.8});
  for (const auto& o :
       both_ways<RMSpropOptions>({0.2, 0.75, 0.5, 1, 0.9, true, 2, half, 7}, {.lr = 0.2,
                                                                              .alpha = 0.75,
                                                                              .eps = 0.5,
                                                                              .weight_decay = 1,
                                                                              .momentum = 0.9,
                                                                              .centered = true,
                                                                              .max_grad_norm = 2,
                                                                              .schedule = half,
                                                                              .max_consecutive_skips = 7}))
    expect_values(after_a_step<RMSprop>(o), {1 - 0.1 * 3 / (std::sqrt(9.0 / 4 - 9.0 / 16) + 0.5)});
  // The momentum is 1, so x = 1 / eps, and the iteration gives 2x - x^3 + x^5 / 2, which bf16 holds.
  for (const auto& o : both_ways<MuonOptions>(
           {0.2, 0.25, 0.5, false, {2, -1, 0.5}, 2, 1, AdjustLr::MatchRmsAdamW, 2, half, 7},
           {.lr = 0.2,
            .weight_decay = 0.25,
            .momentum = 0.5,
            .nesterov = false,
            .ns_coefficients = {2, -1, 0.5},
            .eps = 2,
            .ns_steps = 1,
            .adjust_lr_fn = AdjustLr::MatchRmsAdamW,
            .max_grad_norm = 2,
            .schedule = half,
            .max_consecutive_skips = 7}))
    expect_values(after_a_step<Muon>(o), {1 - 0.1 * 0.25 - 0.1 * 0.2 * 57 / 64});
  expect(MuonOptions{}.adjust_lr_fn == AdjustLr::Original);

  const auto rates = [](const Schedule& schedule) {
    const Tensor weight = ones({1}).requires_grad_();
    SGD sgd({weight}, {.lr = 1, .schedule = schedule});
    std::vector<double> seen;
    for (int i = 0; i < 4; ++i) {
      seen.push_back(sgd.scheduled_lr());
      weight.sum().backward();
      sgd.step();
    }
    return row(seen);
  };
  for (const auto& o : both_ways<Schedule>(
           {Decay::CosineWarmRestarts, 0, 0, 1, 0.1, 0.5, 2},
           {.decay = Decay::CosineWarmRestarts, .step_size = 1, .min_lr_rate = 0.5, .t_mult = 2}))
    expect_values(rates(o), {1, 1, 0.75, 1});
  for (const auto& o :
       both_ways<Schedule>({Decay::OneCycle, 0, 4, 0, 0.1, 0, 1, 0.5, 2, 5}, {.decay = Decay::OneCycle,
                                                                              .total_steps = 4,
                                                                              .pct_start = 0.5,
                                                                              .div_factor = 2,
                                                                              .final_div_factor = 5}))
    expect_values(rates(o), {0.5, 1, 0.55, 0.1});

  for (const auto& o : both_ways<AveragedModelOptions>({0.75, true}, {.decay = 0.75, .use_buffers = true})) {
    const nn::BatchNorm1d model(1);
    AveragedModel<nn::BatchNorm1d> average(nn::BatchNorm1d(1), o);
    average.update_parameters(model);
    for (const Tensor& value : {model.bias, model.running_mean}) nn::init::constant_(value, 4);
    average.update_parameters(model, ones({}) > 0);
    average.update_parameters(model, ones({}) < 0);
    expect_values(cat({average.module.bias, average.module.running_mean, average(ones({1, 1}))[0]}),
                  {1, 1, 1});
  }
}

void check_sharding(const dist::ProcessGroup& group) {
  for (const auto& o : both_ways<dist::DataParallelOptions>({1, false, true}, {.shard_optimizer = true})) {
    const nn::Linear model(1, 1);
    nn::init::zeros_(model.weight);
    const dist::DataParallel parallel(model, group, o);
    OwnOptimizer optimizer({{.params = model.parameters(), .momentum = 0.4}}, {1, {0.1, 0.2}, 0.3, 0, 0.5});
    model(full({1}, 2.0 * group.rank() + 1)).sum().backward({.sync = true});
    optimizer.step();
    // One rank alone updates each of the two parameters.
    group.all_reduce(optimizer.updates);
    expect_values(optimizer.updates, {2});
    // The mean of the first n odd numbers is n.
    expect_values(cat({-model.weight, optimizer.state_dict().at("0.total")}) / group.world_size(), {1, 1});
  }
}

/// Nothing here reaches W&B: the interpreter does not exist, and cases.sh writes the agent's file.
void check_wandb(const dist::ProcessGroup& group) {
  const std::chrono::seconds one(1);
  for (const auto& o : both_ways<training::WandbOptions>(
           {"p", "e", "n", "g", {"t"}, "disabled", "./none", one, 2 * one}, {.project = "p",
                                                                             .entity = "e",
                                                                             .name = "n",
                                                                             .group = "g",
                                                                             .tags = {"t"},
                                                                             .mode = "disabled",
                                                                             .python = "./none",
                                                                             .start_timeout = one,
                                                                             .finish_timeout = 2 * one})) {
    expect(o.project + o.entity + o.name + o.group == "peng" && o.finish_timeout == 2 * one);
    training::WandbTracker tracker(o);
    expect_refusal([&] { tracker.start(); });
    expect(tracker.finish(1) == 0 && tracker.finish() == 0);
  }
  const training::Trial trial = training::wandb_agent_trial(group).value();
  expect(trial.get<std::vector<int64_t>>("sizes") == std::vector<int64_t>{1, 2} && !trial.report(1));
  expect(trial.get<std::vector<double>>("sizes")[1] == 2 && trial.get<std::vector<bool>>("map.on")[0]);
  expect(trial.get<std::vector<std::string>>("absent", std::vector<std::string>{"a"})[0] == "a");
  const auto stop = [](double /*metric*/) { return true; };
  for (const auto& o : both_ways<training::TrialResult>({{1, {}, 2, "folder", stop}, {}, "", 3, true},
                                                        {.trial = {.report = stop}, .stopped = true}))
    expect(o.trial.report(1) && o.stopped);
}

}  // namespace

int main() {
  return status_of([] {
    for (const auto check : {check_ops, check_losses, check_own_ops, check_optimizers, check_modules})
      check();
    const dist::ProcessGroup group = dist::init_process_group();
    check_sharding(group);
    check_wandb(group);
  });
}
