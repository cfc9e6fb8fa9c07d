// The kernels between a backward pass and the new weights.

#include <lockstep/kernels/calls/copy_pieces.h>
#include <lockstep/kernels/runtime/fail.h>

#include "cases.h"

namespace kernel_bench {
namespace {

using lockstep::detail::concat;

// Per parameter. The update reads gradient, weight and two moments, and writes the last three and a copy.
constexpr int64_t kNormBytes = 4;
constexpr int64_t kScaleBytes = 8;
constexpr int64_t kUpdateBytes = 30;
constexpr int64_t kUnpackBytes = 10;

/// `count` f32 tensors of `numel` elements each.
struct Parameters {
  int64_t count;
  int64_t numel;
};

kernels::SlotTable make_table(Arrays& arrays, Parameters parameters, bool with_adam) {
  const auto [count, numel] = parameters;
  const int64_t chunks = kernels::ceil_div(numel, kernels::kChunk);
  auto* grads = static_cast<float*>(arrays.random(DType::F32, count * numel));
  std::vector<kernels::Slot> slots(count);
  for (int32_t i = 0; i < count; ++i) {
    slots[i] = {.grad = grads + i * numel, .numel = numel, .first_chunk = i * chunks, .parameter = i};
  }
  if (with_adam) {
    auto* weights = static_cast<float*>(arrays.random(DType::F32, count * numel));
    auto* first = arrays.zeros<float>(count * numel);
    auto* second = arrays.zeros<float>(count * numel);
    auto* copies = arrays.zeros<uint16_t>(count * numel);
    for (int64_t i = 0; i < count; ++i) {
      slots[i].weight = weights + i * numel;
      slots[i].first_moment = first + i * numel;
      slots[i].second_moment = second + i * numel;
      slots[i].copy = copies + i * numel;
    }
  }
  return {arrays.upload(slots.data(), count), count, count * chunks, arrays.zeros<double>(count * chunks)};
}

/// The three launches of a step, or only the last.
Launch adam(Arrays& arrays, Parameters parameters, bool whole_step) {
  const kernels::Participant optimizer{
      .table = make_table(arrays, parameters, true),
      .groups = arrays.upload(
          kernels::Hyperparameters{.lr = 1e-4, .adam = {.beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8}}),
      .steps = arrays.zeros<int64_t>(parameters.count),
      .coefficients = arrays.zeros<kernels::Coefficients<double>>(parameters.count),
      .status = arrays.zeros<kernels::StepStatus>(1),
      .max_norm = 1};
  const kernels::ChunkNorms norms{optimizer.table};
  const kernels::Settle settle{.participants = arrays.upload(optimizer),
                               .participant_count = 1,
                               .fault = kernels::runtime(arrays.machine().device()).fault(),
                               .norms = arrays.zeros<float>(1),
                               .skipped = arrays.zeros<bool>(1)};
  const kernels::ApplyUpdate update{optimizer.table, optimizer.coefficients};
  if (whole_step) return arrays.launcher(norms, settle, update);
  arrays.launcher(norms, settle)();
  return arrays.launcher(update);
}

Launch clip(Arrays& arrays, Parameters parameters) {
  const kernels::SlotTable table = make_table(arrays, parameters, false);
  // Gradients within the limit are left alone, so a positive limit would scale them only once. This
  // one flips their signs every time, and never shrinks them to denormals.
  const kernels::Clip call{
      .table = table, .max_norm = -1, .norm = arrays.zeros<float>(1), .factor = arrays.zeros<double>(1)};
  return arrays.launcher(kernels::ChunkNorms{table}, call);
}

/// As a sharded step unpacks the other ranks' weights.
Launch copy_pieces(Arrays& arrays, Parameters parameters) {
  const auto [count, numel] = parameters;
  const int64_t chunks = kernels::ceil_div(numel, kernels::kChunk);
  const auto* staged = static_cast<float*>(arrays.random(DType::F32, count * numel));
  auto* weights = arrays.zeros<float>(count * numel);
  auto* copies = arrays.zeros<uint16_t>(count * numel);
  std::vector<kernels::CopiedPiece> pieces(count);
  for (int64_t i = 0; i < count; ++i)
    pieces[i] = {weights + i * numel, staged + i * numel, copies + i * numel, numel, i * chunks};
  return arrays.launcher(kernels::CopyPieces{arrays.upload(pieces.data(), count), count, count * chunks});
}

Case accumulate(DType dtype, int64_t numel) {
  return {concat("unscale_accumulate/", dtype, '/', numel), numel * (element_size(dtype) + 8),
          [=](Arrays& arrays) {
            return arrays.launcher(kernels::Accumulate{.grad = arrays.zeros<float>(numel),
                                                       .incoming = arrays.random(dtype, numel),
                                                       .incoming_dtype = dtype,
                                                       .numel = numel,
                                                       .scale = arrays.upload(1024.0F)});
          }};
}

}  // namespace

Cases update_cases(const Sizes& sizes) {
  const int64_t numel = sizes.numel();
  const Parameters large{4, numel / 4};
  const Parameters small{sizes.rows, sizes.columns};
  const auto name = [](const char* kernel, Parameters p) {
    return concat(kernel, "/f32/", p.count, 'x', p.numel);
  };
  const int64_t step_bytes = numel * (kNormBytes + kUpdateBytes);
  return {
      {name("adam_step", large), step_bytes, [=](Arrays& arrays) { return adam(arrays, large, true); }},
      {name("adam_step", small), step_bytes, [=](Arrays& arrays) { return adam(arrays, small, true); }},
      {name("adam_update", large), numel * kUpdateBytes,
       [=](Arrays& arrays) { return adam(arrays, large, false); }},
      {name("grad_norm", large), numel * kNormBytes,
       [=](Arrays& arrays) {
         return arrays.launcher(kernels::ChunkNorms{make_table(arrays, large, false)});
       }},
      {name("clip", large), numel * (kNormBytes + kScaleBytes),
       [=](Arrays& arrays) { return clip(arrays, large); }},
      {name("copy_pieces", small), numel * kUnpackBytes,
       [=](Arrays& arrays) { return copy_pieces(arrays, small); }},
      accumulate(DType::F16, numel),
      accumulate(DType::F32, numel),
  };
}

}  // namespace kernel_bench
