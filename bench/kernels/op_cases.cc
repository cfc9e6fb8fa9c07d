// The kernels behind tensor ops.

#include <lockstep/kernels/calls/attention.h>
#include <lockstep/kernels/calls/convolution.h>
#include <lockstep/kernels/calls/cross_entropy.h>
#include <lockstep/kernels/calls/embedding.h>
#include <lockstep/kernels/calls/fused_attention.h>
#include <lockstep/kernels/calls/gelu_bias_grad.h>
#include <lockstep/kernels/calls/gemm.h>
#include <lockstep/kernels/calls/map.h>
#include <lockstep/kernels/calls/normalize.h>
#include <lockstep/kernels/calls/pooling.h>
#include <lockstep/kernels/calls/reduce.h>
#include <lockstep/kernels/calls/resample.h>
#include <lockstep/kernels/calls/rotary.h>
#include <lockstep/kernels/calls/row_norm.h>
#include <lockstep/kernels/calls/softmax.h>
#include <lockstep/kernels/calls/sort.h>
#include <lockstep/kernels/math/formulas.h>
#include <lockstep/kernels/runtime/fail.h>

#include "cases.h"

namespace kernel_bench {
namespace {

using lockstep::Shape;
using lockstep::detail::concat;
namespace formula = kernels::formula;

constexpr DType kDTypes[] = {DType::F32, DType::BF16};

/// "softmax/f32/4096x1024".
std::string name_of(const std::string& kernel, DType dtype, const Shape& shape) {
  std::string name = concat(kernel, '/', dtype);
  for (int d = 0; d < shape.size(); ++d) name += concat(d == 0 ? '/' : 'x', shape[d]);
  return name;
}

/// A formula over a matrix, whose inputs have the given strides. A row stride of 0 broadcasts one row.
template <class Formula>
Case map(const std::string& kernel, DType from, DType to, const Shape& shape,
         const std::vector<Shape>& inputs) {
  const auto stored = [=](const Shape& strides) { return strides[0] == 0 ? shape[1] : shape.numel(); };
  int64_t bytes = shape.numel() * element_size(to);
  for (const Shape& strides : inputs) bytes += stored(strides) * element_size(from);
  const auto prepare = [=](Arrays& arrays) {
    kernels::Map call{.formula = formula::Formulas::index_of<Formula>(),
                      .out = arrays.zeros(to, shape.numel()),
                      .out_dtype = to};
    const Shape dense = kernels::contiguous_strides(shape);
    std::array<const Shape*, 1 + kernels::Map::kMaxInputs> strides{&dense};
    for (size_t k = 0; k < inputs.size(); ++k) {
      call.inputs[k] = {.data = arrays.random(from, stored(inputs[k])), .dtype = from};
      strides.at(1 + k) = &inputs[k];
    }
    call.walk = {shape, strides};
    return arrays.launcher(call);
  };
  return {name_of(kernel, from, shape), bytes, prepare};
}

void add_maps(Cases& cases, const Sizes& sizes) {
  const Shape shape{sizes.rows, sizes.columns};
  const Shape dense{sizes.columns, 1};
  const Shape one_row{0, 1};
  const Shape transposed{1, sizes.rows};
  for (const DType narrow : {DType::F16, DType::BF16}) {
    cases.push_back(map<formula::Copy>(concat("cast_to_", narrow), DType::F32, narrow, shape, {dense}));
    cases.push_back(map<formula::Copy>("cast_to_f32", narrow, DType::F32, shape, {dense}));
  }
  for (const DType dtype : kDTypes) {
    cases.push_back(map<formula::Relu>("relu", dtype, dtype, shape, {dense}));
    cases.push_back(map<formula::Gelu>("gelu", dtype, dtype, shape, {dense}));
    cases.push_back(map<formula::Add>("add", dtype, dtype, shape, {dense, dense}));
  }
  cases.push_back(map<formula::Add>("add_row", DType::F32, DType::F32, shape, {dense, one_row}));
  cases.push_back(map<formula::Copy>("transpose", DType::F32, DType::F32, shape, {transposed}));
}

void add_reductions(Cases& cases, const Sizes& sizes) {
  using Op = kernels::Reduce::Op;
  const auto add = [&](const char* kernel, Op op, DType dtype, int64_t outer, int64_t length, int64_t inner) {
    const auto prepare = [=](Arrays& arrays) {
      return arrays.launcher(kernels::Reduce{.op = op,
                                             .in = arrays.random(dtype, outer * length * inner),
                                             .in_dtype = dtype,
                                             .out = arrays.zeros(dtype, outer * inner),
                                             .out_dtype = dtype,
                                             .outer = outer,
                                             .length = length,
                                             .inner = inner});
    };
    cases.push_back({name_of(kernel, dtype, {sizes.rows, sizes.columns}),
                     outer * (length + 1) * inner * element_size(dtype), prepare});
  };
  for (const DType dtype : kDTypes) add("sum_all", Op::Sum, dtype, 1, sizes.numel(), 1);
  add("sum_each_row", Op::Sum, DType::F32, sizes.rows, sizes.columns, 1);
  add("sum_each_column", Op::Sum, DType::F32, 1, sizes.rows, sizes.columns);
  add("max_each_row", Op::Max, DType::F32, sizes.rows, sizes.columns, 1);
}

/// A whole sort of each row, as nucleus sampling needs, and a choice of two, as a router makes.
void add_sorts(Cases& cases, const Sizes& sizes) {
  for (const int64_t kept : {sizes.columns, int64_t{2}}) {
    const auto prepare = [=](Arrays& arrays) {
      return arrays.launcher(kernels::Sort{.lines = sizes.rows,
                                           .length = sizes.columns,
                                           .kept = kept,
                                           .x = arrays.random(DType::F32, sizes.numel()),
                                           .indices = arrays.zeros<int64_t>(sizes.rows * kept)});
    };
    cases.push_back({name_of(kept == 2 ? "top_2" : "sort", DType::F32, {sizes.rows, sizes.columns}),
                     sizes.numel() * element_size(DType::F32) + sizes.rows * kept * element_size(DType::I64),
                     prepare});
  }
}

/// One of the two passes of `interpolate`: doubles the rows, each new one from two old ones.
Case upsample(const Sizes& sizes) {
  const int64_t rows = 2 * sizes.rows;
  const auto prepare = [=](Arrays& arrays) {
    std::vector<int64_t> starts(rows + 1);
    std::vector<int64_t> positions(2 * rows);
    for (int64_t i = 0; i <= rows; ++i) starts[i] = 2 * i;
    for (int64_t i = 0; i < 2 * rows; ++i) positions[i] = std::min(i / 4 + i % 2, sizes.rows - 1);
    const std::vector<double> weights(2 * rows, 0.5);
    return arrays.launcher(kernels::Resample{.starts = arrays.upload(starts.data(), rows + 1),
                                             .positions = arrays.upload(positions.data(), 2 * rows),
                                             .weights = arrays.upload(weights.data(), 2 * rows),
                                             .outer = 1,
                                             .from = sizes.rows,
                                             .to = rows,
                                             .inner = sizes.columns,
                                             .in = arrays.random(DType::F32, sizes.numel()),
                                             .out = arrays.zeros(DType::F32, 2 * sizes.numel())});
  };
  return {name_of("upsample", DType::F32, {sizes.rows, sizes.columns}),
          3 * sizes.numel() * element_size(DType::F32), prepare};
}

void add_softmax(Cases& cases, DType dtype, const Sizes& sizes) {
  const int64_t numel = sizes.numel();
  const auto make = [=](Arrays& arrays) {
    return kernels::Softmax{.dtype = dtype,
                            .rows = sizes.rows,
                            .columns = sizes.columns,
                            .x = arrays.random(dtype, numel),
                            .y = arrays.zeros(dtype, numel)};
  };
  const auto backward = [=](Arrays& arrays) {
    const kernels::SoftmaxGrad call{
        .forward = make(arrays), .dy = arrays.random(dtype, numel), .dx = arrays.zeros(dtype, numel)};
    arrays.launcher(call.forward)();
    return arrays.launcher(call);
  };
  const Shape shape{sizes.rows, sizes.columns};
  const int64_t bytes = numel * element_size(dtype);
  cases.push_back({name_of("softmax", dtype, shape), 2 * bytes,
                   [=](Arrays& arrays) { return arrays.launcher(make(arrays)); }});
  cases.push_back({name_of("softmax_grad", dtype, shape), 3 * bytes, backward});
}

void add_transformer_kernels(Cases& cases, DType dtype, const Sizes& sizes) {
  const int64_t rows = sizes.rows;
  const int64_t columns = sizes.columns;
  const int64_t numel = sizes.numel();
  const auto add = [&](const char* kernel, int64_t passes, auto make) {
    cases.push_back({name_of(kernel, dtype, {rows, columns}), passes * numel * element_size(dtype),
                     [=](Arrays& arrays) { return arrays.launcher(make(arrays)); }});
  };
  const auto mask = [](Arrays& arrays) {
    return kernels::DropoutMask(arrays.upload(kernels::RandomState{}), 0.1);
  };
  const auto indices = [=](Arrays& arrays, int64_t bound) {
    std::vector<int64_t> values(rows);
    for (int64_t i = 0; i < rows; ++i) values[i] = i * 7919 % bound;
    return arrays.upload(values.data(), rows);
  };
  const auto bounded = [](Arrays& arrays, int64_t size) {
    return kernels::IndexedDim{
        .size = size, .op = "bench", .fault = kernels::runtime(arrays.machine().device()).fault()};
  };
  const auto loss = [=](Arrays& arrays) {
    return kernels::CrossEntropy{.dtype = dtype,
                                 .rows = rows,
                                 .classes = bounded(arrays, columns),
                                 .ignore_index = -1,
                                 .logits = arrays.random(dtype, numel),
                                 .labels = indices(arrays, columns),
                                 .statistics = arrays.zeros<kernels::RowStatistics<float>>(rows),
                                 .losses = arrays.zeros<float>(rows),
                                 .label_weights = arrays.zeros<float>(rows)};
  };
  add("dropout", 2, [=](Arrays& arrays) {
    return kernels::Dropout{dtype, numel, mask(arrays), arrays.random(dtype, numel),
                            arrays.zeros(dtype, numel)};
  });
  add("attention_softmax_dropout", 3, [=](Arrays& arrays) {
    return kernels::AttentionSoftmax{.dtype = dtype,
                                     .queries = rows,
                                     .keys = columns,
                                     .scores = arrays.random(DType::F32, numel),
                                     .addends = {arrays.random(DType::F32, columns), nullptr},
                                     .rows = {rows, {}},
                                     .weights = arrays.zeros(dtype, numel),
                                     .dropout = mask(arrays),
                                     .dropped = arrays.zeros(dtype, numel)};
  });
  const auto norm = [=](Arrays& arrays) {
    return kernels::Normalize{.dtype = dtype,
                              .geometry = {.batch = rows, .channels = columns, .groups = 1},
                              .eps = 1e-5,
                              .x = arrays.random(dtype, numel),
                              .weight = arrays.random(DType::F32, columns),
                              .mean = arrays.zeros<float>(rows),
                              .variance = arrays.zeros<float>(rows),
                              .inverse_std = arrays.random(DType::F32, rows),
                              .y = arrays.zeros(dtype, numel)};
  };
  add("row_norm_of_sum", 4, [=](Arrays& arrays) {
    return kernels::RowNorm{norm(arrays),
                            {{arrays.random(dtype, numel), dtype}, {arrays.random(dtype, numel), dtype}}};
  });
  add("row_norm_grad", 4, [=](Arrays& arrays) {
    return kernels::RowNormGrad{.forward = norm(arrays),
                                .dy = {arrays.random(dtype, numel), dtype},
                                .waiting = arrays.random(dtype, numel),
                                .dx = arrays.zeros(dtype, numel),
                                .dweight = arrays.zeros<float>(columns),
                                .dbias = arrays.zeros<float>(columns)};
  });
  add("gelu_bias_grad", 3, [=](Arrays& arrays) {
    return kernels::GeluBiasGrad{dtype,
                                 rows,
                                 columns,
                                 true,
                                 arrays.random(dtype, numel),
                                 arrays.random(dtype, numel),
                                 arrays.zeros(dtype, numel),
                                 arrays.zeros<float>(columns)};
  });
  add("rotary", 2, [=](Arrays& arrays) {
    const Shape dense = columns;
    return kernels::Rotary{.dtype = dtype,
                           .width = columns,
                           .pairs = columns / 2,
                           .x = arrays.random(dtype, numel),
                           .cos = arrays.random(DType::F32, columns / 2),
                           .sin = arrays.random(DType::F32, columns / 2),
                           .y = arrays.zeros(dtype, numel),
                           .rows = {rows, {&dense, &dense, nullptr}}};
  });
  add("cross_entropy", 1, loss);
  add("cross_entropy_grad", 2, [=](Arrays& arrays) {
    const kernels::CrossEntropyGrad call{loss(arrays), arrays.random(DType::F32, rows),
                                         arrays.zeros(dtype, numel)};
    arrays.launcher(call.forward)();
    return call;
  });
  add("embedding_grad_of_3_rows", 1, [=](Arrays& arrays) {
    return kernels::EmbeddingGrad{.dtype = dtype,
                                  .count = rows,
                                  .width = columns,
                                  .rows = bounded(arrays, 3),
                                  .indices = indices(arrays, 3),
                                  .dy = arrays.random(dtype, numel),
                                  .out = arrays.zeros<float>(3 * columns)};
  });
}

void add_norm(Cases& cases, const std::string& kernel, DType dtype, const kernels::NormGeometry& geometry) {
  const int64_t numel = geometry.numel();
  const auto make = [=](Arrays& arrays) {
    return kernels::Normalize{.dtype = dtype,
                              .geometry = geometry,
                              .eps = 1e-5,
                              .x = arrays.random(dtype, numel),
                              .weight = arrays.random(DType::F32, geometry.channels),
                              .bias = arrays.random(DType::F32, geometry.channels),
                              .mean = arrays.zeros<float>(geometry.sets()),
                              .variance = arrays.zeros<float>(geometry.sets()),
                              .inverse_std = arrays.zeros<float>(geometry.sets()),
                              .y = arrays.zeros(dtype, numel)};
  };
  const auto backward = [=](Arrays& arrays) {
    const kernels::NormalizeGrad call{.forward = make(arrays),
                                      .dy = arrays.random(dtype, numel),
                                      .dx = arrays.zeros(dtype, numel),
                                      .dweight = arrays.zeros<float>(geometry.channels),
                                      .dbias = arrays.zeros<float>(geometry.channels)};
    arrays.launcher(call.forward)();
    return arrays.launcher(call);
  };
  Shape shape{geometry.batch, geometry.channels};
  if (geometry.spatial > 1) shape.push_back(geometry.spatial);
  const int64_t bytes = numel * element_size(dtype);
  cases.push_back({name_of(kernel, dtype, shape), 2 * bytes,
                   [=](Arrays& arrays) { return arrays.launcher(make(arrays)); }});
  cases.push_back({name_of(kernel + "_grad", dtype, shape), 3 * bytes, backward});
}

/// `layout` has an n or a t for each factor, as in BLAS.
Case gemm(const std::string& layout, DType dtype, int64_t batch, int64_t m, int64_t n, int64_t k) {
  const auto prepare = [=](Arrays& arrays) {
    const auto factor = [&](int64_t rows, int64_t columns, bool transposed) {
      return kernels::Matrix{.data = arrays.random(dtype, batch * rows * columns),
                             .row_stride = transposed ? rows : columns,
                             .transposed = transposed,
                             .batch_stride = rows * columns};
    };
    return arrays.launcher(kernels::Gemm{.dtype = dtype,
                                         .batch = batch,
                                         .m = m,
                                         .n = n,
                                         .k = k,
                                         .a = factor(m, k, layout[0] == 't'),
                                         .b = factor(k, n, layout[1] == 't'),
                                         .out = arrays.zeros(dtype, batch * m * n)});
  };
  return {name_of("gemm_" + layout, dtype, {batch, m, n, k}), 2 * batch * m * n * k, prepare, dtype};
}

std::string format_suffix(bool channels_last) { return channels_last ? "_last" : ""; }

/// ResNet's max pool and its gradient.
void add_pooling(Cases& cases, DType dtype, const Sizes& sizes, bool channels_last) {
  const int64_t side = sizes.image_side;
  const kernels::SlidingWindow window{
      .input = side, .output = (side + 1) / 2, .size = 3, .stride = 2, .padding = 1};
  const int64_t planes = sizes.batch * sizes.channels;
  const int64_t pixels = planes * side * side;
  const int64_t windows = planes * window.output * window.output;
  for (const bool is_gradient : {false, true}) {
    const auto prepare = [=](Arrays& arrays) {
      return arrays.launcher(
          kernels::Pool{.kind = is_gradient ? kernels::Pool::Kind::Spread : kernels::Pool::Kind::Max,
                        .dtype = dtype,
                        .batch = channels_last ? sizes.batch : 1,
                        .channels = channels_last ? sizes.channels : planes,
                        .channels_last = channels_last,
                        .rows = window,
                        .columns = window,
                        .in = arrays.random(dtype, is_gradient ? windows : pixels),
                        .out = arrays.zeros(dtype, is_gradient ? pixels : windows),
                        .chosen = arrays.zeros(DType::U8, windows)});
    };
    const std::string kernel = concat("max_pool", format_suffix(channels_last), is_gradient ? "_grad" : "");
    cases.push_back({name_of(kernel, dtype, {sizes.batch, sizes.channels, side, side}),
                     (pixels + windows) * element_size(dtype) + windows, prepare});
  }
}

/// A convolution with a padding of 1 that keeps the number of channels, and its two gradients.
void add_convolution(Cases& cases, DType dtype, const Sizes& sizes, int64_t taps, int64_t stride,
                     bool channels_last = false, bool depthwise = false) {
  using Result = kernels::Convolution::Result;
  const int64_t side = sizes.image_side;
  const kernels::SlidingWindow window{
      .input = side, .output = (side + 2 - taps) / stride + 1, .size = taps, .stride = stride, .padding = 1};
  const kernels::ConvGeometry geometry{.batch = sizes.batch,
                                       .in_channels = sizes.channels,
                                       .out_channels = sizes.channels,
                                       .groups = depthwise ? sizes.channels : 1,
                                       .rows = window,
                                       .columns = window,
                                       .channels_last = channels_last};
  const int64_t planes = sizes.batch * sizes.channels;
  const auto add = [&](const char* suffix, Result result) {
    const auto prepare = [=](Arrays& arrays) {
      return arrays.launcher(
          kernels::Convolution{.result = result,
                               .dtype = dtype,
                               .geometry = geometry,
                               .x = arrays.random(dtype, planes * geometry.in_pixels()),
                               .w = arrays.random(dtype, geometry.out_channels * geometry.patch()),
                               .y = arrays.random(dtype, planes * geometry.out_pixels())});
    };
    const std::string kernel =
        concat(depthwise ? "depthwise_k" : "conv_k", taps, 's', stride, format_suffix(channels_last), suffix);
    cases.push_back({name_of(kernel, dtype, {sizes.batch, sizes.channels, side, side}),
                     2 * planes * geometry.out_pixels() * geometry.patch(), prepare, dtype});
  };
  add("", Result::Y);
  add("_grad_x", Result::X);
  add("_grad_w", Result::W);
}

/// Causal, on four heads of 64.
void add_fused_attention(Cases& cases, DType dtype, int64_t tokens) {
  constexpr int64_t kHeads = 4;
  constexpr int64_t kWidth = 64;
  const auto heads = [=](Arrays& arrays) {
    return kernels::HeadArray{arrays.random(dtype, kHeads * tokens * kWidth),
                              dtype,
                              {kHeads * tokens * kWidth, tokens * kWidth, kWidth, 1}};
  };
  const auto forward = [=](Arrays& arrays) {
    return kernels::FusedAttention{.batch = 1,
                                   .heads = kHeads,
                                   .kv_heads = kHeads,
                                   .queries = tokens,
                                   .keys = tokens,
                                   .width = kWidth,
                                   .value_width = kWidth,
                                   .scale = 0.125,
                                   .causal = true,
                                   .q = heads(arrays),
                                   .k = heads(arrays),
                                   .v = heads(arrays),
                                   .out = heads(arrays),
                                   .statistics = arrays.zeros<float>(2 * kHeads * tokens)};
  };
  const auto backward = [=](Arrays& arrays) {
    const kernels::FusedAttentionGrad call{forward(arrays), heads(arrays), heads(arrays), heads(arrays),
                                           heads(arrays)};
    arrays.launcher(call.forward)();
    return arrays.launcher(call);
  };
  const int64_t product = kHeads * tokens * tokens * kWidth;  // half of the scores, at two FLOPs each
  const Shape shape{kHeads, tokens, kWidth};
  cases.push_back({name_of("fused_attention", dtype, shape), 2 * product,
                   [=](Arrays& arrays) { return arrays.launcher(forward(arrays)); }, dtype});
  cases.push_back({name_of("fused_attention_grad", dtype, shape), 5 * product, backward, dtype});
}

}  // namespace

Cases op_cases(const Sizes& sizes, lockstep::Device device) {
  Cases cases;
  add_maps(cases, sizes);
  add_reductions(cases, sizes);
  add_sorts(cases, sizes);
  cases.push_back(upsample(sizes));
  for (const DType dtype : kDTypes) add_softmax(cases, dtype, sizes);
  for (const DType dtype : kDTypes) add_transformer_kernels(cases, dtype, sizes);
  for (const DType dtype : kDTypes) add_norm(cases, "layer_norm", dtype, {sizes.rows, sizes.columns, 1, 1});
  const int64_t pixels = sizes.image_side * sizes.image_side;
  add_norm(cases, "batch_norm", DType::F32, {sizes.batch, sizes.channels, pixels, 0});
  add_norm(cases, "group_norm", DType::F32, {sizes.batch, sizes.channels, pixels, 4});
  for (const DType dtype : {DType::F32, DType::BF16}) {
    add_norm(cases, "batch_norm_last", dtype, {sizes.batch, sizes.channels, pixels, 0, true});
    add_norm(cases, "group_norm_last", dtype, {sizes.batch, sizes.channels, pixels, 4, true});
    for (const bool channels_last : {false, true}) add_pooling(cases, dtype, sizes, channels_last);
    for (const bool depthwise : {false, true})
      add_convolution(cases, dtype, sizes, 3, 1, /*channels_last=*/true, depthwise);
  }
  // On a GPU that call is cuDNN's, if there is one for the case.
  for (const DType dtype : kDTypes) {
    if (device.is_cpu()) add_fused_attention(cases, dtype, sizes.gemm_side);
  }
  const int64_t side = sizes.gemm_side / 2;
  for (const DType dtype : kDTypes) {
    for (const char* layout : {"nn", "nt", "tn"}) cases.push_back(gemm(layout, dtype, 1, side, side, side));
    cases.push_back(gemm("nn", dtype, side / 16, side / 8, side / 8, side / 8));
  }
  for (const DType dtype : kDTypes) add_convolution(cases, dtype, sizes, 3, 1);
  add_convolution(cases, DType::F32, sizes, 4, 2);
  return cases;
}

Case ceiling_case(const Sizes& sizes, std::optional<DType> gemm_dtype) {
  if (gemm_dtype) return gemm("nn", *gemm_dtype, 1, sizes.gemm_side, sizes.gemm_side, sizes.gemm_side);
  const int64_t numel = sizes.numel();
  const int64_t bytes = numel * element_size(DType::F32);
  return {"copy", 2 * bytes, [=](Arrays& arrays) -> Launch {
            void* to = arrays.zeros(DType::F32, numel);
            const void* from = arrays.random(DType::F32, numel);
            return [=, &machine = arrays.machine()] { machine.copy(to, from, bytes); };
          }};
}

}  // namespace kernel_bench
