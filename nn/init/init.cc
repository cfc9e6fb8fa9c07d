#include <cmath>

#include <lockstep/core/autograd.h>
#include <lockstep/core/creation.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/nn/init.h>
#include <lockstep/nn/init/init.h>

namespace lockstep {
namespace {

constinit thread_local bool skips_init = false;

/// How many inputs feed one output (`dim` 1), or the reverse (`dim` 0).
double fan(const char* op, const Tensor& weight, int dim) {
  if (weight.dim() < 2) detail::fail(op, ": needs a weight with at least 2 dimensions, got ", weight.shape());
  return static_cast<double>(weight.size(dim) * detail::part(weight.shape(), 2, weight.dim()).numel());
}

double root_of_ratio(double numerator, double fans) { return fans > 0 ? std::sqrt(numerator / fans) : 0; }

double xavier_std(const char* op, const Tensor& weight, double gain) {
  return gain * root_of_ratio(2, fan(op, weight, 0) + fan(op, weight, 1));
}

double kaiming_std(const char* op, const Tensor& weight, double slope) {
  return root_of_ratio(2 / (1 + slope * slope), fan(op, weight, 1));
}

Tensor uniform_with_std(const Tensor& tensor, double std) {
  return nn::init::uniform_(tensor, -std::sqrt(3.0) * std, std::sqrt(3.0) * std);
}

Tensor by_fan_in(const Tensor& tensor, const Tensor& weight) {
  const double bound = root_of_ratio(1, fan("init", weight, 1));
  return nn::init::uniform_(tensor, -bound, bound);
}

}  // namespace

Tensor detail::default_weight(const char* layer, const Shape& shape) {
  check_sizes(layer, shape);
  const Tensor weight = empty(shape);
  return by_fan_in(weight, weight);
}

Tensor detail::default_bias(const Tensor& weight, int64_t size) { return by_fan_in(empty(size), weight); }

nn::SkipInit::SkipInit() : previous_(std::exchange(skips_init, true)) {}
nn::SkipInit::~SkipInit() { skips_init = previous_; }

namespace nn::init {

Tensor constant_(const Tensor& tensor, double value) {
  const NoGrad no_grad;
  return tensor.fill_(value);
}

Tensor uniform_(const Tensor& tensor, double low, double high) {
  const NoGrad no_grad;
  return skips_init ? tensor.fill_(NAN) : tensor.uniform_(low, high);
}

Tensor normal_(const Tensor& tensor, double mean, double std) {
  const NoGrad no_grad;
  return skips_init ? tensor.fill_(NAN) : tensor.normal_(mean, std);
}

Tensor xavier_uniform_(const Tensor& weight, double gain) {
  return uniform_with_std(weight, xavier_std("xavier_uniform_", weight, gain));
}
Tensor xavier_normal_(const Tensor& weight, double gain) {
  return normal_(weight, 0, xavier_std("xavier_normal_", weight, gain));
}

Tensor kaiming_uniform_(const Tensor& weight, double negative_slope) {
  return uniform_with_std(weight, kaiming_std("kaiming_uniform_", weight, negative_slope));
}

Tensor kaiming_normal_(const Tensor& weight, double negative_slope) {
  return normal_(weight, 0, kaiming_std("kaiming_normal_", weight, negative_slope));
}

}  // namespace nn::init
}  // namespace lockstep
