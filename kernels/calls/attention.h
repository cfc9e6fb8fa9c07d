#pragma once

#include <lockstep/kernels/calls/dropout.h>
#include <lockstep/kernels/math/walk.h>

namespace lockstep::kernels {

/// weights = softmax(scores * scale + addends) over the keys that the masks allow, for each row of
/// contiguous, non-empty scores[..., queries, keys]. A row with no such key, or with nothing above -inf,
/// gives zeros. The scores may be a block of a larger problem.
struct AttentionSoftmax {
  enum Array { kFirstAddend, kSecondAddend, kAllowed, kDropout };

  DType dtype = DType::F32;  ///< of the results; the scores and addends are in its compute type
  int64_t queries = 0;
  int64_t keys = 0;
  double scale = 1;
  bool causal = false;
  int64_t diagonal = 0;  ///< if `causal`, query i sees the keys up to i + diagonal
  const void* scores = nullptr;
  const void* addends[2] = {};       ///< optional
  const uint8_t* allowed = nullptr;  ///< optional
  Walk<4> rows = {};                 ///< where each row starts in each `Array`; their rows are dense
  void* weights = nullptr;
  DropoutMask dropout = {};
  int64_t dropout_start = 0;  ///< the place of the first score in `dropout`
  void* dropped = nullptr;    ///< optional: the weights after `dropout`

  /// How many keys a row sees.
  LOCKSTEP_HD int64_t visible(int64_t row) const {
    const int64_t count = causal ? row % queries + diagonal + 1 : keys;
    return count < 0 ? 0 : count < keys ? count : keys;
  }

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

/// The gradient of the softmax's argument is dy * dropped - weights * sum(dy * dropped), which needs neither
/// the masks nor the random numbers. Without dropout, `dropped` is `weights`. The sum is divided by that of
/// the weights, which rounding has moved from 1, so that a row's gradients still add up to 0.
struct AttentionSoftmaxGrad {
  DType dtype = DType::F32;  ///< of all but `dy` and `daddends`, which are in its compute type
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
