#pragma once

#include <lockstep/kernels/calls/dropout.h>
#include <lockstep/kernels/math/walk.h>

namespace lockstep::kernels {

/// weights = softmax(scores * scale + addends) over the keys that the masks allow, for each row of
/// contiguous, non-empty scores[..., queries, keys]. A row with no such key, or with nothing above -inf,
/// gives zeros.
struct AttentionSoftmax {
  DType dtype = DType::F32;
  int64_t queries = 0;
  int64_t keys = 0;
  double scale = 1;
  bool causal = false;
  const void* scores = nullptr;
  const void* addends[2] = {};       ///< optional, in the compute type
  const uint8_t* allowed = nullptr;  ///< optional
  /// Where each row starts in the addends and in `allowed`: at a multiple of `keys`, as their rows are dense.
  Walk<3> rows = {};
  void* weights = nullptr;
  DropoutMask dropout = {};
  void* dropped = nullptr;  ///< optional: the weights after `dropout`

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

/// The gradient of the softmax's argument is dy * dropped - weights * sum(dy * dropped), which needs neither
/// the masks nor the random numbers. Without dropout, `dropped` is `weights`.
struct AttentionSoftmaxGrad {
  DType dtype = DType::F32;
  int64_t rows = 0;
  int64_t keys = 0;
  double scale = 1;
  const void* weights = nullptr;
  const void* dropped = nullptr;
  const void* dy = nullptr;
  void* dscores = nullptr;
  void* daddends = nullptr;  ///< optional: the same without `scale`

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
