// The installed cuDNN, whose entry points cudnn.cc replaces. It can plan for a card that is only described.
#pragma once

#include <cstdint>

#include <cudnn.h>

/// The library's own definition of a function that the emulator replaces.
#define REAL(function) reinterpret_cast<decltype(&(function))>(::emulator::find_in_cudnn(#function))

namespace emulator {

/// What cuDNN's heuristics ask about a card, where cards differ.
struct Card {
  const char* name;
  int architecture;
  int multiprocessors;
  int shared_bytes_per_block;
  int blocks_per_multiprocessor;
  int threads_per_multiprocessor;
  int l2_bytes;
};

/// From now on the real cuDNN ranks the engines and makes the plans, for `card`, and none of the emulator's
/// own rules apply to it. Running such a plan only counts it, so this is for a dry run on one thread.
/// `card` must last as long as the process.
void plan_for_card(const Card& card);

// For cudnn.cc.

void* find_in_cudnn(const char* name);
bool plans_for_a_card();

/// The entry points that then differ from the library's own, which would need a GPU and its handle.
namespace described_card {
cudnnStatus_t set_attribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                            cudnnBackendAttributeType_t type, int64_t count, const void* elements);
cudnnStatus_t finalize(cudnnBackendDescriptor_t descriptor);
cudnnStatus_t execute(cudnnBackendDescriptor_t plan);
}  // namespace described_card

}  // namespace emulator
