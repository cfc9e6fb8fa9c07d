#pragma once

#include <lockstep/core/autograd/leaf.h>
#include <lockstep/kernels/calls/update.h>

namespace lockstep::detail {

/// Each tensor once, in order. One that cannot hold a gradient is an error.
std::vector<Tensor> distinct_leaves(const char* op, const std::vector<Tensor>& tensors);

/// The device-resident table of gradients that the update's kernels walk.
class Slots {
 public:
  void clear();
  /// Adds a leaf that holds a non-empty gradient, local ones last. With a `piece`, the slot has only those
  /// elements, and the other ranks' slots have the rest. The caller may fill in the other fields.
  kernels::Slot& add(const Leaf& leaf, std::optional<Piece> piece);
  std::span<kernels::Slot> rows() { return slots_; }
  /// Sends the table to the device, unless it is there already. `sharing` is needed if any rank has a local
  /// gradient in its table.
  kernels::SlotTable upload(Device device, Reducer* sharing);
  /// Runs the first pass over the uploaded table. With `sharing` or any piece it is collective, and all
  /// ranks get one norm.
  void measure(const char* op, const kernels::SlotTable& table, Device device, Reducer* sharing);
  /// After `measure`, with the leaves of all slots in order: gives each partial gradient its `joint_norms`,
  /// if it has a loss scale.
  void note_joint_norms(std::span<Leaf* const> leaves, Device device) const;

 private:
  std::vector<kernels::Slot> slots_;
  int64_t chunks_ = 0;
  int64_t local_chunks_ = 0;
  ShardGroup* shards_ = nullptr;  ///< set if a slot is a piece
  kernels::DeviceTable table_;
  kernels::Buffer chunk_norms_;
  Tensor local_squares_;
};

}  // namespace lockstep::detail
