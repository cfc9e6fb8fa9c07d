#include "support/tensors.h"

#include <cmath>
#include <numeric>
#include <random>

namespace lockstep::test {
namespace {

std::mt19937_64& engine() {
  static std::mt19937_64 instance;
  return instance;
}

Values uniform(int64_t count, double low, double high) {
  Values result(count);
  for (double& value : result) value = low + (high - low) * static_cast<double>(engine()() >> 11) * 0x1p-53;
  return result;
}

Tensor poisoned(const Shape& shape, const Tensor& like) {
  return full(shape, is_floating_point(like.dtype()) ? kNan : 1.0,
              {.dtype = like.dtype(), .device = like.device()});
}

}  // namespace

Tensor vec(const Values& values, DType dtype) { return tensor(values, on_device(dtype)); }

Tensor leaf(const Values& values, DType dtype) { return vec(values, dtype).requires_grad_(); }

Tensor leaf_with_grad(const Values& values, const Values& gradient, DType dtype) {
  Tensor result = leaf(values, dtype);
  result.set_grad(vec(gradient, dtype));
  return result;
}

Tensor counting(const Shape& shape, DType dtype) {
  Values result(shape.numel());
  std::iota(result.begin(), result.end(), 0.0);
  return vec(result, dtype).view(shape).detach();
}

void restart_samples() { engine().seed(1); }

Tensor sample(const Shape& shape, DType dtype, double low, double high) {
  return vec(uniform(shape.numel(), low, high), dtype).view(shape).detach();
}

Tensor positive(const Shape& shape, DType dtype) { return sample(shape, dtype, 0.5, 2); }

Tensor integers(const Shape& shape, int64_t low, int64_t high, DType dtype) {
  Values result = uniform(shape.numel(), static_cast<double>(low), static_cast<double>(high));
  for (double& value : result) value = std::floor(value);
  return vec(result, dtype).view(shape).detach();
}

Tensor strided(const Tensor& x) {
  if (x.dim() == 0) return misaligned(x);
  Shape wide = x.shape();
  wide[x.dim() - 1] = 2 * x.size(-1) + 1;
  return poisoned(wide, x).slice(-1, 1, INT64_MAX, 2).copy_(x.detach()).detach();
}

Tensor transposed(const Tensor& x) {
  Dims reversed;
  for (int dim = x.dim() - 1; dim >= 0; --dim) reversed.push_back(dim);
  return x.detach().permute(reversed).clone().permute(reversed).detach();
}

Tensor misaligned(const Tensor& x) {
  return poisoned({x.numel() + 2}, x).slice(0, 1, -1).view(x.shape()).copy_(x.detach()).detach();
}

Tensor channels_last(const Tensor& x) {
  return x.dim() == 4 ? packed(x).to(MemoryFormat::ChannelsLast).detach() : packed(x);
}

Values values(const Tensor& x) { return x.to_vector<double>(); }

double Array::operator()(const Shape& index) const {
  const int skipped = index.size() - shape_.size();
  int64_t offset = 0;
  for (int dim = 0; dim < shape_.size(); ++dim) {
    if (shape_[dim] != 1) offset = offset * shape_[dim] + index[skipped + dim];
  }
  return values_.at(offset);
}

void for_each_index(const Shape& shape, const std::function<void(const Shape& index)>& visit) {
  Shape index(std::vector<int64_t>(shape.size(), 0));
  for (int64_t left = shape.numel(); left > 0; --left) {
    visit(index);
    for (int dim = shape.size() - 1; dim >= 0 && ++index[dim] == shape[dim]; --dim) index[dim] = 0;
  }
}

Tensor tabulate(const Shape& shape, const std::function<double(const Shape& index)>& element) {
  Values result;
  for_each_index(shape, [&](const Shape& index) { result.push_back(element(index)); });
  return tensor(result).view(shape);
}

StateDict snapshot(const nn::Module& module) {
  StateDict state = module.state_dict();
  for (auto& [name, value] : state) value = value.clone();
  return state;
}

}  // namespace lockstep::test
