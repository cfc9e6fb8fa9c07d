#pragma once

// Convolutions by oneDNN, and the rule for which ones it gets.

#include <array>

#include <lockstep/kernels/calls/convolution.h>
#include <lockstep/kernels/cpu/onednn/matmul.h>
#include <lockstep/kernels/cpu/onednn/primitive.h>

namespace lockstep::kernels::cpu::onednn {

/// Whether to expect oneDNN to be faster. Nothing is timed and no address counts, so every run chooses alike.
bool wins(const Convolution& call, const Machine& machine);

/// A primitive's weight gradient passes over all the weights for each image, which small images do not repay.
bool is_mostly_weights(const Convolution& call);

/// What one of x, w and y is to the primitive, and how the call holds it.
struct ConvArray {
  Role role;
  bool is_result;
  DType dtype;
  Shape sizes;
  Shape strides;
  Shape wanted;  ///< strides; none for the primitive's choice
};

/// The convolution of some images of a call. A primitive takes them with their channels last, and weights in
/// an order of its own choice, so other arrays pass through a copy.
class ConvPlan {
 public:
  ConvPlan(const Convolution& call, int64_t images);

  bool exists() const { return convolution_ != nullptr; }
  /// On the calling thread, for x, w and y. A weight gradient is f32.
  void run(const std::array<void*, 3>& given) const;

 private:
  Owned describe_copy(const ConvArray& array) const;

  std::array<ConvArray, 3> arrays_;
  std::shared_ptr<const Primitive> convolution_;
  std::array<std::shared_ptr<const Primitive>, 3> copies_;
};

}  // namespace lockstep::kernels::cpu::onednn
