#include <algorithm>
#include <array>
#include <vector>

#include <lockstep/kernels/cpu/onednn/convolution.h>
#include <lockstep/kernels/math/walk.h>

namespace lockstep::kernels::cpu::onednn {
namespace {

using Result = Convolution::Result;

/// In that order, for `images` of the batch. A weight gradient is f32, since the threads' are summed.
std::array<ConvArray, 3> arrays_of(const Convolution& call, int64_t images) {
  const ConvGeometry& g = call.geometry;
  const auto of_images = [&](Role role, bool is_result, int64_t channels, int64_t height, int64_t width) {
    const Shape sizes{images, channels, height, width};
    const Shape last{channels * height * width, 1, width * channels, channels};
    return ConvArray{role, is_result, call.dtype, sizes, g.channels_last ? last : contiguous_strides(sizes),
                     last};
  };
  Shape filters{g.out_channels / g.groups, g.in_channels / g.groups, g.rows.size, g.columns.size};
  if (g.groups > 1) filters = {g.groups, filters[0], filters[1], filters[2], filters[3]};
  const bool to_x = call.result == Result::X;
  const bool to_w = call.result == Result::W;
  const bool to_y = call.result == Result::Y;
  return {of_images(to_x ? Role::SourceGradient : Role::Source, to_x, g.in_channels, g.rows.input,
                    g.columns.input),
          ConvArray{to_w ? Role::WeightsGradient : Role::Weights,
                    to_w,
                    to_w ? DType::F32 : call.dtype,
                    filters,
                    contiguous_strides(filters),
                    {}},
          of_images(to_y ? Role::Destination : Role::DestinationGradient, to_y, g.out_channels, g.rows.output,
                    g.columns.output)};
}

Owned describe(const Convolution& call, const std::array<ConvArray, 3>& arrays) {
  const Library& dnnl = *library();
  const auto layout = [&](int i) { return Layout(arrays[i].dtype, arrays[i].sizes, arrays[i].wanted); };
  const std::array layouts{layout(0), layout(1), layout(2)};
  const void* x = layouts[0].get();
  const void* w = layouts[1].get();
  const void* y = layouts[2].get();
  const SlidingWindow& rows = call.geometry.rows;
  const SlidingWindow& columns = call.geometry.columns;
  const int64_t strides[kMostDimensions] = {rows.stride, columns.stride};
  const int64_t gaps[kMostDimensions] = {rows.dilation - 1, columns.dilation - 1};
  const int64_t padding[kMostDimensions] = {rows.padding, columns.padding};
  const auto with_window = [&](auto function, auto... first) {
    return [=, &strides, &gaps, &padding](auto... last) {
      return function(first..., strides, gaps, padding, padding, last...);
    };
  };
  const Owned attributes = make_attributes(/*accumulate=*/false);
  Handle descriptor = nullptr;
  Status status = 0;
  if (dnnl.version.major == 2) {
    Version2Convolution op = {};
    status = call.result == Result::Y   ? with_window(dnnl.v2.dilated_convolution_forward_desc_init, &op,
                                                      kForwardTraining, kDirectConvolution, x, w, nullptr, y)()
             : call.result == Result::X ? with_window(dnnl.v2.dilated_convolution_backward_data_desc_init,
                                                      &op, kDirectConvolution, x, w, y)()
                                        : with_window(dnnl.v2.dilated_convolution_backward_weights_desc_init,
                                                      &op, kDirectConvolution, x, w, nullptr, y)();
    if (status == 0)
      status = dnnl.v2.primitive_desc_create(&descriptor, &op, attributes.get(), dnnl.engine, nullptr);
  } else {
    status = call.result == Result::Y
                 ? with_window(dnnl.v3.convolution_forward_primitive_desc_create, &descriptor, dnnl.engine,
                               kForwardTraining, kDirectConvolution, x, w, nullptr, y)(attributes.get())
             : call.result == Result::X
                 ? with_window(dnnl.v3.convolution_backward_data_primitive_desc_create, &descriptor,
                               dnnl.engine, kDirectConvolution, x, w, y)(nullptr, attributes.get())
                 : with_window(dnnl.v3.convolution_backward_weights_primitive_desc_create, &descriptor,
                               dnnl.engine, kDirectConvolution, x, w, nullptr, y)(nullptr, attributes.get());
  }
  return owned_descriptor(status, descriptor);
}

}  // namespace

ConvPlan::ConvPlan(const Convolution& call, int64_t images) : arrays_(arrays_of(call, images)) {
  const ConvGeometry& g = call.geometry;
  std::vector<int64_t> key{Primitive::kConvolution,
                           static_cast<int64_t>(call.result),
                           static_cast<int64_t>(call.dtype),
                           images,
                           g.in_channels,
                           g.out_channels,
                           g.groups};
  for (const SlidingWindow& w : {g.rows, g.columns})
    key.insert(key.end(), {w.input, w.output, w.size, w.stride, w.padding, w.dilation});
  convolution_ = Primitive::find(key, [&] { return describe(call, arrays_); });
  key.push_back(0);
  for (size_t i = 0; convolution_ && i < arrays_.size(); ++i) {
    if (arrays_[i].strides == arrays_[i].wanted) continue;
    key.back() = static_cast<int64_t>(i);
    copies_[i] = Primitive::find(key, [&] { return describe_copy(arrays_[i]); });
    if (!copies_[i]) convolution_.reset();
  }
}

void ConvPlan::run(const std::array<void*, 3>& given) const {
  std::array<Buffer, 3> own;
  const auto copy = [&](size_t i, const void* from, const void* to) {
    copies_[i]->run({{Role::Source, from}, {Role::Destination, to}});
  };
  const auto argument = [&](size_t i) -> Primitive::Array {
    const Role role = arrays_[i].role;
    if (!copies_[i]) return {role, given[i]};
    own[i] = Buffer(runtime(), library()->memory_desc_get_size(convolution_->layout_of(role)));
    if (!arrays_[i].is_result) copy(i, given[i], own[i].data());
    return {role, own[i].data()};
  };
  convolution_->run({argument(0), argument(1), argument(2)});
  for (size_t i = 0; i < arrays_.size(); ++i) {
    if (copies_[i] && arrays_[i].is_result) copy(i, own[i].data(), given[i]);
  }
}

Owned ConvPlan::describe_copy(const ConvArray& array) const {
  const Library& dnnl = *library();
  const Layout given(array.dtype, array.sizes, array.strides);
  const void* from = given.get();
  const void* to = convolution_->layout_of(array.role);
  if (array.is_result) std::swap(from, to);
  Handle descriptor = nullptr;
  const Status status = dnnl.reorder_primitive_desc_create(&descriptor, from, dnnl.engine, to, dnnl.engine,
                                                           make_attributes(/*accumulate=*/false).get());
  return owned_descriptor(status, descriptor);
}

bool is_mostly_weights(const Convolution& call) {
  const ConvGeometry& g = call.geometry;
  return call.result == Result::W && g.groups == 1 && g.out_pixels() <= 64 &&
         g.out_channels * g.patch() > (1 << 19);
}

bool wins(const Convolution& call, const Machine& machine) {
  constexpr int64_t kLeastMultiplies = int64_t{1} << 22;
  const ConvGeometry& g = call.geometry;
  if (g.batch * g.out_pixels() * g.out_channels * g.patch() < kLeastMultiplies || g.is_depthwise())
    return false;
  // A first layer has too little work to repay moving its result's channels.
  if (!g.channels_last && g.in_channels < 8) return false;
  if (call.dtype == DType::BF16) return machine.has_bf16;
  if (is_mostly_weights(call)) return false;
  // Narrow groups fill only a part of our vectors.
  const bool is_narrow = g.groups > 1 && std::min(g.in_channels, g.out_channels) / g.groups < 16;
  return machine.has_avx512 && (is_narrow || !machine.eigen_has_avx512);
}

}  // namespace lockstep::kernels::cpu::onednn
