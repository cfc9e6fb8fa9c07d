#pragma once

#include <algorithm>

#include <lockstep/kernels/calls/indexing.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels {

/// All that the gradient needs to know of a row, besides its logits and its target.
template <class C>
struct RowStatistics {
  C largest;
  C log_sum;  ///< apart from `largest`, whose size would round it away
  C total_share;

  LOCKSTEP_HD C log_probability(C logit) const { return logit - largest - log_sum; }
};

/// The loss of each row of non-empty logits[rows, classes] is -sum(share * log_softmax(row)),
/// where share = weight * (target * (1 - smoothing) + smoothing / classes). The other real arrays are
/// contiguous, and in the compute type. A row whose label is ignored or out of range is not read, and has no
/// loss and no gradient.
struct CrossEntropy {
  DType dtype = DType::F32;
  int64_t rows = 0;
  IndexedDim classes = {};
  int64_t ignore_index = 0;
  double smoothing = 0;
  const void* logits = nullptr;
  int64_t row_stride = classes.size;    ///< of the logits
  const int64_t* labels = nullptr;      ///< either these,
  const void* probabilities = nullptr;  ///< or these
  const void* weight = nullptr;         ///< optional, per class
  void* statistics = nullptr;           ///< a `RowStatistics` per row
  void* losses = nullptr;
  void* label_weights = nullptr;  ///< each row's part in the denominator of a mean over labels

  /// A row's label, and the share that it has on top of what is spread over all classes.
  template <class C>
  struct Label {
    bool counts = true;
    int64_t index = -1;
    C weight = 0;
    C share = 0;
  };

  template <class C>
  LOCKSTEP_KERNEL_CODE Label<C> label(int64_t row) const {
    if (labels == nullptr) return {};
    const int64_t index = labels[row];
    if (index == ignore_index || !classes.admits(index)) return {.counts = false};
    const C own = weight != nullptr ? static_cast<const C*>(weight)[index] : 1;
    return {.index = index, .weight = own, .share = own * static_cast<C>(1 - smoothing)};
  }

  /// Whether any class but the label has a share.
  LOCKSTEP_HD bool is_spread() const { return probabilities != nullptr || smoothing > 0; }

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

/// dlogits = factor * dlosses * (softmax(row) * total_share - share).
struct CrossEntropyGrad {
  CrossEntropy forward = {};
  const void* dlosses = nullptr;  ///< null for ones
  void* dlogits = nullptr;        ///< may be the logits, if their stride is the same
  /// Of `dlogits`: the number of classes, or `padded_stride`. The padding may be written.
  int64_t row_stride = forward.classes.size;
  double factor = 1;
  bool runs_forward = false;  ///< does the work of `forward` too, while each row is in the cache

  /// A GPU wants rows that start on 16 bytes, for this kernel and for the products that follow it.
  static int64_t padded_stride(int64_t classes, DType dtype, Device device) {
    constexpr int64_t kFewestClasses = 128;
    return device.is_cuda() && classes >= kFewestClasses ? round_up(classes, 16 / element_size(dtype))
                                                         : classes;
  }

  /// The fewest rows of logits whose products keep `device` busy.
  static int64_t rows_for_a_product(int64_t classes, Device device) {
    return device.is_cuda() ? std::max<int64_t>(4096, (1 << 26) / classes)
                            : std::max<int64_t>(512, (1 << 22) / classes);
  }

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
