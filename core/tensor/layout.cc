#include <algorithm>

#include <lockstep/core/tensor/layout.h>
#include <lockstep/kernels/math/element.h>

namespace lockstep::detail {

Tensor allocate_in_order_of(const char* op, const Tensor& like, const Shape& shape, DType dtype) {
  // Where the stride says nothing, a dimension stays right inside the one before it.
  Shape keys = like.strides();
  Dims order;
  for (int d = 0; d < like.dim(); ++d) {
    if (keys[d] == 0 || like.size(d) == 1) keys[d] = d == 0 ? INT64_MAX : keys[d - 1];
    order.push_back(d);
  }
  if (!order.empty())
    std::stable_sort(order.begin(), order.end() - 1, [&](int a, int b) { return keys[a] > keys[b]; });
  Shape strides = shape;
  int64_t stride = 1;
  for (int i = order.size() - 1; i >= 0; --i) {
    strides[static_cast<int>(order[i])] = stride;
    stride *= std::max<int64_t>(shape[static_cast<int>(order[i])], 1);
  }
  Tensor result = make_view(allocate(op, shape, dtype, like.device()), shape, strides);
  result.impl().base = {};
  return result;
}

Tensor joined_view(std::span<const Tensor> parts, int dim) {
  const Tensor& first = parts.front();
  Shape shape = first.shape();
  Shape strides = first.strides();
  // A dimension of one element has no stride of its own, so the distance to the next part stands in.
  const auto distance_to = [&](const Tensor& part) {
    return (data<char>(part) - data<char>(first)) / element_size(first.dtype());
  };
  int64_t length = 0;
  for (const Tensor& part : parts) {
    shape[dim] = part.size(dim);
    if (part.impl().storage != first.impl().storage || part.dtype() != first.dtype() ||
        part.shape() != shape || part.numel() == 0)
      return {};
    if (length == 1) strides[dim] = distance_to(part);
    for (int d = 0; d < part.dim(); ++d) {
      if (shape[d] > 1 && part.strides()[d] != strides[d]) return {};
    }
    if (length > 0 && (strides[dim] <= 0 || distance_to(part) != length * strides[dim])) return {};
    length += shape[dim];
  }
  shape[dim] = length;
  return make_view(first, shape, strides);
}

}  // namespace lockstep::detail
