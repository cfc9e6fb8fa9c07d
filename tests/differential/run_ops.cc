// Lockstep's side of compare.py. Usage: run_ops DEVICE CASES RESULTS, where the last two are safetensors
// files.
//
// A case called "OP/N" has the inputs "OP/N/a", "/b" and "/c", each [rows, 36]. It gets the result "OP/N/y"
// and the gradients "/da", "/db" and "/dc", or else "/error". The same comes for strided inputs, under
// "OP/N/strided/".

#include <cmath>
#include <functional>
#include <iostream>

#include <lockstep/lockstep.h>

namespace {

using namespace lockstep;
using In = const Tensor&;
using Op = Tensor (*)(In, In, In);

Tensor images(In x) { return x.reshape({x.size(0), 4, 3, 3}); }
Tensor last(In x) { return images(x).to(MemoryFormat::ChannelsLast); }
Tensor channels(In x) { return x[0].slice(0, 0, 4); }
Tensor labels(In x) { return arange(0, x.size(0), 1, {.device = x.device()}); }

/// compare.py has a twin for each.
const std::map<std::string, Op>& ops() {
  static const std::map<std::string, Op> table{
      {"abs", [](In a, In, In) { return abs(a); }},
      {"sign", [](In a, In, In) { return sign(a); }},
      {"floor", [](In a, In, In) { return floor(a); }},
      {"ceil", [](In a, In, In) { return ceil(a); }},
      {"round", [](In a, In, In) { return round(a); }},
      {"square", [](In a, In, In) { return square(a); }},
      {"sqrt", [](In a, In, In) { return sqrt(a); }},
      {"rsqrt", [](In a, In, In) { return rsqrt(a); }},
      {"reciprocal", [](In a, In, In) { return reciprocal(a); }},
      {"exp", [](In a, In, In) { return exp(a); }},
      {"expm1", [](In a, In, In) { return expm1(a); }},
      {"log", [](In a, In, In) { return log(a); }},
      {"log1p", [](In a, In, In) { return log1p(a); }},
      {"sin", [](In a, In, In) { return sin(a); }},
      {"cos", [](In a, In, In) { return cos(a); }},
      {"erf", [](In a, In, In) { return erf(a); }},
      {"relu", [](In a, In, In) { return relu(a); }},
      {"gelu", [](In a, In, In) { return gelu(a); }},
      {"silu", [](In a, In, In) { return silu(a); }},
      {"sigmoid", [](In a, In, In) { return sigmoid(a); }},
      {"tanh", [](In a, In, In) { return tanh(a); }},
      {"softplus", [](In a, In, In) { return softplus(a); }},
      {"isnan", [](In a, In, In) { return isnan(a); }},
      {"isfinite", [](In a, In, In) { return isfinite(a); }},
      {"tril", [](In a, In, In) { return tril(a); }},
      {"triu", [](In a, In, In) { return triu(a); }},
      {"neg", [](In a, In, In) { return -a; }},
      {"leaky_relu", [](In a, In, In) { return leaky_relu(a, 0.25); }},
      {"gelu_tanh", [](In a, In, In) { return gelu(a, {GeluApproximation::Tanh}); }},
      {"add", [](In a, In b, In) { return a + b; }},
      {"sub", [](In a, In b, In) { return a - b; }},
      {"mul", [](In a, In b, In) { return a * b; }},
      {"div", [](In a, In b, In) { return a / b; }},
      {"pow", [](In a, In b, In) { return pow(a, b); }},
      {"maximum", [](In a, In b, In) { return maximum(a, b); }},
      {"minimum", [](In a, In b, In) { return minimum(a, b); }},
      {"eq", [](In a, In b, In) { return a == b; }},
      {"ne", [](In a, In b, In) { return a != b; }},
      {"lt", [](In a, In b, In) { return a < b; }},
      {"le", [](In a, In b, In) { return a <= b; }},
      {"gt", [](In a, In b, In) { return a > b; }},
      {"ge", [](In a, In b, In) { return a >= b; }},
      {"not", [](In a, In, In) { return ~a; }},
      {"and", [](In a, In b, In) { return a & b; }},
      {"or", [](In a, In b, In) { return a | b; }},
      {"mul_broadcast", [](In a, In b, In) { return a * b[0]; }},
      {"div_broadcast", [](In a, In b, In) { return a / b[0]; }},
      {"add_broadcast", [](In a, In b, In) { return a + b[0]; }},
      {"mul_huge", [](In a, In, In) { return a * 1e40; }},
      {"div_scalar", [](In a, In, In) { return a / 3; }},
      {"less_than_tiny", [](In a, In, In) { return a < 1e-10; }},
      {"pow_3", [](In a, In, In) { return pow(a, 3); }},
      {"pow_half", [](In a, In, In) { return pow(a, 0.5); }},
      {"pow_minus_2", [](In a, In, In) { return pow(a, -2.0); }},
      {"pow_of_2", [](In a, In, In) { return pow(2, a); }},
      {"add_", [](In a, In b, In) { return a.detach().clone().add_(b.detach()); }},
      {"mul_", [](In a, In b, In) { return a.detach().clone().mul_(b.detach()); }},
      {"div_", [](In a, In b, In) { return a.detach().clone().div_(b.detach()); }},
      {"clamp", [](In a, In, In) { return clamp(a, 0, 2); }},
      {"clamp_tensors", [](In a, In b, In c) { return clamp(a, b, c); }},
      {"lerp", [](In a, In b, In) { return lerp(a, b, 0.25); }},
      {"lerp_tensor", [](In a, In b, In c) { return lerp(a, b, c); }},
      {"where", [](In a, In b, In c) { return where(a > 0, b, c); }},
      {"masked_fill", [](In a, In b, In) { return masked_fill(a, b > 0, -1e9); }},
      {"sum", [](In a, In, In) { return a.sum(); }},
      {"sum_rows", [](In a, In, In) { return a.sum(1); }},
      {"sum_columns", [](In a, In, In) { return a.sum(0); }},
      {"mean", [](In a, In, In) { return a.mean(); }},
      {"mean_rows", [](In a, In, In) { return a.mean(1); }},
      {"mean_columns", [](In a, In, In) { return a.mean(0); }},
      {"amax", [](In a, In, In) { return a.amax(); }},
      {"amax_rows", [](In a, In, In) { return a.amax(1); }},
      {"amax_columns", [](In a, In, In) { return a.amax(0); }},
      {"amin", [](In a, In, In) { return a.amin(); }},
      {"amin_rows", [](In a, In, In) { return a.amin(1); }},
      {"amin_columns", [](In a, In, In) { return a.amin(0); }},
      {"logsumexp", [](In a, In, In) { return a.logsumexp(); }},
      {"logsumexp_rows", [](In a, In, In) { return a.logsumexp(1); }},
      {"logsumexp_columns", [](In a, In, In) { return a.logsumexp(0); }},
      {"any", [](In a, In, In) { return a.any(); }},
      {"any_rows", [](In a, In, In) { return a.any(1); }},
      {"any_columns", [](In a, In, In) { return a.any(0); }},
      {"all", [](In a, In, In) { return a.all(); }},
      {"all_rows", [](In a, In, In) { return a.all(1); }},
      {"all_columns", [](In a, In, In) { return a.all(0); }},
      {"mean_apart", [](In a, In, In) { return a.reshape({a.size(0), 3, a.size(1) / 3}).mean({0, 2}); }},
      {"norm_apart", [](In a, In, In) { return a.reshape({a.size(0), 3, a.size(1) / 3}).norm(2, {0, 2}); }},
      {"var", [](In a, In, In) { return a.var(1); }},
      {"std", [](In a, In, In) { return a.std(1); }},
      {"var_columns", [](In a, In, In) { return a.var(0, 0); }},
      {"norm", [](In a, In, In) { return a.norm(); }},
      {"norm_rows", [](In a, In, In) { return a.norm(2, 1); }},
      {"norm_1", [](In a, In, In) { return a.norm(1, 1); }},
      {"norm_3", [](In a, In, In) { return a.norm(3, 1); }},
      {"norm_inf", [](In a, In, In) { return a.norm(INFINITY, 1); }},
      {"argmax", [](In a, In, In) { return a.argmax(1); }},
      {"argmin", [](In a, In, In) { return a.argmin(1); }},
      {"softmax", [](In a, In, In) { return softmax(a, 1); }},
      {"log_softmax", [](In a, In, In) { return log_softmax(a, 1); }},
      {"softmax_columns", [](In a, In, In) { return softmax(a, 0); }},
      {"matmul", [](In a, In b, In) { return matmul(a, b.transpose(0, 1)); }},
      {"matmul_batched", [](In a, In b, In) { return matmul(images(a), images(b)); }},
      {"linear", [](In a, In b, In c) { return linear(a, b, c.select(1, 0)); }},
      {"attention", [](In a, In b, In c) { return scaled_dot_product_attention(a, b, c); }},
      {"conv2d", [](In a, In b, In c) { return conv2d(images(a), images(b), c.select(1, 0), {.padding = 1}); }},
      {"conv_transpose2d", [](In a, In b, In c) { return conv_transpose2d(images(a), images(b), c[0].slice(0, 0, 4), {.stride = 2}); }},
      {"max_pool2d", [](In a, In, In) { return max_pool2d(images(a), 2, {.stride = 1, .padding = 1}); }},
      {"avg_pool2d", [](In a, In, In) { return avg_pool2d(images(a), 2, {.stride = 1, .padding = 1}); }},
      {"layer_norm", [](In a, In b, In c) { return layer_norm(a, 36, b[0], c[0]); }},
      {"rms_norm", [](In a, In b, In) { return rms_norm(a, 36, b[0], 1e-5); }},
      {"group_norm", [](In a, In b, In c) { return group_norm(images(a), 2, channels(b), channels(c)); }},
      {"batch_norm", [](In a, In b, In c) { return batch_norm(images(a), {}, {}, channels(b), channels(c), {.training = true}); }},
      {"batch_norm_eval", [](In a, In b, In c) { return batch_norm(images(a), channels(a).detach(), ones_like(channels(a)), channels(b), channels(c)); }},
      {"conv2d_last", [](In a, In b, In c) { return conv2d(last(a), images(b), c.select(1, 0), {.padding = 1}); }},
      {"conv2d_depthwise", [](In a, In b, In) { return conv2d(last(a), b[0].reshape({4, 1, 3, 3}), {}, {.groups = 4}); }},
      {"max_pool2d_last", [](In a, In, In) { return max_pool2d(last(a), 2, {.stride = 1, .padding = 1}); }},
      {"avg_pool2d_last", [](In a, In, In) { return avg_pool2d(last(a), 2, {.stride = 1, .padding = 1}); }},
      {"group_norm_last", [](In a, In b, In c) { return group_norm(last(a), 2, channels(b), channels(c)); }},
      {"batch_norm_last", [](In a, In b, In c) { return batch_norm(last(a), {}, {}, channels(b), channels(c), {.training = true}); }},
      {"batch_norm_relu", [](In a, In b, In c) { return batch_norm_relu(last(a), last(c), {}, {}, channels(b), {}, {.training = true}); }},
      {"layer_norm_of_sum", [](In a, In b, In c) { return add_layer_norm(a, zeros_like(a), 36, b[0], c[0]).output; }},
      {"rms_norm_of_sum", [](In a, In b, In) { return add_rms_norm(a, zeros_like(a), 36, b[0], 1e-5).output; }},
      {"linear_gelu", [](In a, In b, In c) { return linear_gelu(a, b, c.select(1, 0)); }},
      {"linear_cross_entropy", [](In a, In b, In) { return linear_cross_entropy(a, b, labels(a)); }},
      {"sort", [](In a, In, In) { return sort(a, 1).values; }},
      {"argsort", [](In a, In, In) { return argsort(a, 1, {.descending = true}); }},
      {"topk", [](In a, In, In) { return topk(a, 5).values; }},
      {"max_along", [](In a, In, In) { return a.max(1).values; }},
      {"min_position", [](In a, In, In) { return a.min(1).indices; }},
      {"cumsum", [](In a, In, In) { return cumsum(a, 1); }},
      {"cumprod", [](In a, In, In) { return cumprod(images(a), 2); }},
      {"prod", [](In a, In, In) { return images(a).prod(2); }},
      {"scatter", [](In a, In b, In) { return scatter(a, 1, labels(a).unsqueeze(1), b); }},
      {"scatter_add", [](In a, In b, In) { return scatter_add(a, 1, labels(a).unsqueeze(1), b); }},
      {"index_add", [](In a, In b, In) { return index_add(a, 0, flip(labels(a), 0), b); }},
      {"one_hot", [](In a, In, In) { return one_hot(a.argmax(1), 36); }},
      {"nonzero", [](In a, In, In) { return nonzero(a); }},
      {"masked_select", [](In a, In b, In) { return masked_select(a, b > 0); }},
      {"pad", [](In a, In, In) { return pad(a, {2, -1}, {.value = 1}); }},
      {"pad_reflect", [](In a, In, In) { return pad(images(a), {2, 1, 0, 1}, {.mode = PadMode::Reflect}); }},
      {"pad_replicate", [](In a, In, In) { return pad(images(a), {2, 1, 0, 1}, {.mode = PadMode::Replicate}); }},
      {"flip", [](In a, In, In) { return flip(a, {0, 1}); }},
      {"roll", [](In a, In, In) { return roll(a, 5, 1); }},
      {"repeat", [](In a, In, In) { return repeat(a, {2, 1}); }},
      {"repeat_interleave", [](In a, In, In) { return repeat_interleave(a, 2, 1); }},
      {"matmul_einsum", [](In a, In b, In) { return einsum("nchw,nkhw->kcn", {images(a), images(b)}); }},
      {"conv1d", [](In a, In b, In) { return conv1d(images(a).flatten(2), b[0].reshape({3, 4, 3}), {}, {.stride = 2}); }},
      {"conv_transpose1d", [](In a, In b, In) { return conv_transpose1d(images(a).flatten(2), b[0].reshape({4, 3, 3})); }},
      {"adaptive_avg_pool2d", [](In a, In, In) { return adaptive_avg_pool2d(images(a), 2); }},
      {"interpolate", [](In a, In, In) { return interpolate(images(a), {.size = 5}); }},
      {"interpolate_bilinear", [](In a, In, In) { return interpolate(images(a), {.size = 4, .mode = InterpolateMode::Bilinear}); }},
      {"l1_loss", [](In a, In b, In) { return l1_loss(a, b); }},
      {"smooth_l1_loss", [](In a, In b, In) { return smooth_l1_loss(a, b, {.beta = 0.5}); }},
      {"huber_loss", [](In a, In b, In) { return huber_loss(a, b, {.delta = 0.5}); }},
      {"nll_loss", [](In a, In, In) { return nll_loss(a, labels(a)); }},
      {"kl_div", [](In a, In, In) { return kl_div(a, full_like(a, 0.25), {.reduction = Reduction::Sum}); }},
      {"normalize", [](In a, In, In) { return normalize(a); }},
      {"norm_cosine", [](In a, In b, In) { return cosine_similarity(a, b); }},
      {"mse_loss", [](In a, In b, In) { return mse_loss(a, b); }},
      {"cross_entropy", [](In a, In, In) { return cross_entropy(a, labels(a)); }},
      {"cross_entropy_smoothed", [](In a, In, In) { return cross_entropy(a, labels(a), {.label_smoothing = 0.25}); }},
      {"cross_entropy_soft", [](In a, In, In) { return cross_entropy(a, full_like(a, 0.03125)); }},
      {"binary_cross_entropy", [](In a, In, In) { return binary_cross_entropy_with_logits(a, full_like(a, 0.25)); }},
      {"gather", [](In a, In, In) { return a.gather(1, labels(a).unsqueeze(1).expand({-1, 3})); }},
      {"index_select", [](In a, In, In) { return a.index_select(1, labels(a)); }},
      {"embedding", [](In a, In, In) { return embedding(labels(a), a.transpose(0, 1)); }},
      {"cat", [](In a, In b, In) { return cat({a, b}, 1); }},
      {"stack", [](In a, In b, In) { return stack({a, b}); }},
      {"slice", [](In a, In, In) { return a.slice(1, 1, -1, 2); }},
      {"chunk", [](In a, In, In) { return a.chunk(3, 1)[1]; }},
      {"expand", [](In a, In, In) { return a.unsqueeze(0).expand({3, -1, -1}); }},
      {"permute", [](In a, In, In) { return images(a).permute({2, 0, 3, 1}).flatten(1); }},
      {"to_f16", [](In a, In, In) { return a.to(DType::F16); }},
      {"to_bf16", [](In a, In, In) { return a.to(DType::BF16); }},
      {"to_f32", [](In a, In, In) { return a.to(DType::F32); }},
      {"to_i64", [](In a, In, In) { return a.to(DType::I64); }},
      {"to_bool", [](In a, In, In) { return a.to(DType::Bool); }},
  };
  return table;
}

/// Five values in turn, which every dtype holds. No size of an input is a multiple of five.
Tensor incoming_gradient(In y) {
  constexpr std::array kValues{1.0, -0.5, 0.25, 2.0, -1.0};
  std::vector<double> values(y.numel());
  for (size_t i = 0; i < values.size(); ++i) values[i] = kValues[i % kValues.size()];
  return tensor(values, {.dtype = y.dtype(), .device = y.device()}).view(y.shape());
}

void run_case(Op op, std::vector<Tensor> inputs, const std::string& prefix, StateDict& results) {
  try {
    for (Tensor& x : inputs) x = x.detach().requires_grad_(is_floating_point(x.dtype()));
    const Tensor y = op(inputs[0], inputs[1], inputs[2]);
    results[prefix + "y"] = y.detach().to(Device::cpu());
    if (!y.requires_grad()) return;
    const std::vector<Tensor> gradients =
        grad(y, inputs, {.grad_output = incoming_gradient(y), .allow_unused = true});
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (gradients[i].defined()) results[prefix + "d" + "abc"[i]] = gradients[i].detach().to(Device::cpu());
    }
  } catch (const Error& error) {
    const std::string_view message = error.what();
    results[prefix + "error"] = tensor(std::vector<uint8_t>(message.begin(), message.end()));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw Error("usage: run_ops DEVICE CASES RESULTS");
  const StateDict cases = load_safetensors(argv[2], argv[1]);
  StateDict results;
  for (const auto& [key, a] : cases) {
    if (!key.ends_with("/a")) continue;
    const std::string prefix = key.substr(0, key.size() - 1);
    const auto op = ops().find(key.substr(0, key.find('/')));
    if (op == ops().end()) throw Error("there is no op for " + key);
    std::vector<Tensor> inputs{a, cases.at(prefix + "b"), cases.at(prefix + "c")};
    run_case(op->second, inputs, prefix, results);
    for (Tensor& x : inputs) x = stack({x, x}, 2).select(2, 1);
    run_case(op->second, inputs, prefix + "strided/", results);
  }
  save_safetensors(results, argv[3]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
