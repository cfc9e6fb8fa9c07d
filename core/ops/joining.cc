#include <algorithm>

#include <lockstep/core/autograd/node.h>
#include <lockstep/core/joining.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/core/tensor/memory_format.h>

namespace lockstep {

using namespace detail;

Tensor cat(const std::vector<Tensor>& tensors, int dim) {
  if (tensors.empty()) fail("cat: the list of tensors is empty");
  const Tensor& first = tensors.front();
  if (first.dim() == 0) fail("cat: 0-d tensors have no dimension to join along; use stack");
  dim = wrap_dim("cat", dim, first.shape());
  DType dtype = first.dtype();
  Shape shape = first.shape();
  std::vector<int64_t> starts{0};
  for (const Tensor& x : tensors) {
    shape[dim] = x.shape()[dim];
    if (x.shape() != shape)
      fail("cat: cannot join ", first.shape(), " and ", x.shape(), " along dimension ", dim,
           "; the other sizes must be equal");
    check_same_device("cat", first, x);
    dtype = promote(dtype, x.dtype());
    starts.push_back(starts.back() + shape[dim]);
  }
  shape[dim] = starts.back();

  const bool keeps_last = std::ranges::any_of(tensors, is_channels_last);
  Tensor out = allocate("cat", shape, dtype, first.device(),
                        keeps_last ? MemoryFormat::ChannelsLast : MemoryFormat::Contiguous);
  for (size_t i = 0; i < tensors.size(); ++i) copy_into(out.slice(dim, starts[i], starts[i + 1]), tensors[i]);
  const std::vector<TensorOrScalar> inputs(tensors.begin(), tensors.end());
  if (!should_record("cat", out, inputs)) return out;
  attach("cat", out, inputs, {}, [dim, starts = std::move(starts)](GradContext& ctx) {
    for (int i = 0; i + 1 < std::ssize(starts); ++i) {
      if (ctx.needs(i)) ctx.give(i, ctx.grad().slice(dim, starts[i], starts[i + 1]));
    }
  });
  return out;
}

Tensor stack(const std::vector<Tensor>& tensors, int dim) {
  if (tensors.empty()) fail("stack: the list of tensors is empty");
  dim = wrap_dim("stack", dim, tensors.front().shape(), 1);
  std::vector<Tensor> layers;
  layers.reserve(tensors.size());
  for (const Tensor& x : tensors) {
    if (x.shape() != tensors.front().shape())
      fail("stack: the shapes must be equal, got ", tensors.front().shape(), " and ", x.shape());
    check_same_device("stack", tensors.front(), x);
    layers.push_back(x.unsqueeze(dim));
  }
  return cat(layers, dim);
}

}  // namespace lockstep
