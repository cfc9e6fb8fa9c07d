#pragma once

#include <lockstep/core/tensor.h>
#include <lockstep/kernels/calls/adafactor.h>

namespace lockstep::detail {

/// Adafactor's second table, row for row beside `Slots`, and the scratch memory of its stages.
class FactoredSlots {
 public:
  void clear();
  /// `row_moment` is undefined for fewer than two dimensions.
  void add(const Shape& shape, const Tensor& row_moment);
  /// Sends the table to the device, unless it is there already, and returns the call that walks it.
  kernels::ApplyAdafactor upload(Device device, const kernels::Participant& participant);

 private:
  std::vector<kernels::FactoredSlot> slots_;
  int64_t tiles_ = 0;
  int64_t scratch_size_ = 0;
  kernels::DeviceTable table_;
  kernels::Buffer scratch_;
  kernels::Buffer tile_sums_;
};

}  // namespace lockstep::detail
