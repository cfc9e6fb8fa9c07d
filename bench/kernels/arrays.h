#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include <lockstep/kernels/calls/for_each.h>
#include <lockstep/kernels/calls/random.h>
#include <lockstep/kernels/runtime/dispatch.h>

#include "machine.h"

namespace kernel_bench {

using lockstep::DType;
namespace kernels = lockstep::kernels;

/// Queues one run of a kernel.
using Launch = std::function<void()>;

/// Owns the device memory of one benchmark. All of it is written when it is made, so that no page is
/// first touched on the clock.
class Arrays {
 public:
  explicit Arrays(const Machine& machine) : machine_(machine) {}

  const Machine& machine() const { return machine_; }
  int64_t bytes() const { return bytes_; }

  template <class T>
  T* zeros(int64_t count) {
    void* data = allocate(count * sizeof(T));
    kernels::runtime(machine_.device()).zero(data, count * sizeof(T));
    return static_cast<T*>(data);
  }
  void* zeros(DType dtype, int64_t count) { return zeros<char>(count * element_size(dtype)); }

  /// Normal numbers, since a GPU multiplies zeros at a higher clock. They repeat, as drawing is slow.
  void* random(DType dtype, int64_t count) {
    const int64_t size = element_size(dtype);
    const int64_t drawn = std::min<int64_t>(count, 1 << 16);
    auto* data = static_cast<char*>(allocate(count * size));
    const kernels::RandomFill fill{.distribution = kernels::RandomFill::Distribution::Normal,
                                   .state = upload(kernels::RandomState{.draws = buffers_.size()}),
                                   .out = data,
                                   .dtype = dtype,
                                   .numel = drawn};
    launcher(kernels::ForEach<kernels::RandomFill>{kernels::ceil_div(drawn, fill.per_item()), fill})();
    for (int64_t done = drawn; done < count; done *= 2) {
      machine_.copy(data + done * size, data, std::min(done, count - done) * size);
    }
    return data;
  }

  template <class T>
  const T* upload(const T* values, int64_t count) {
    void* data = allocate(count * sizeof(T));
    kernels::runtime(machine_.device()).write(data, values, count * sizeof(T));
    return static_cast<const T*>(data);
  }
  template <class T>
  const T* upload(const T& value) {
    return upload(&value, 1);
  }

  /// What dispatches `calls`, in order, on this device.
  template <class... Calls>
  Launch launcher(const Calls&... calls) const {
    return [device = machine_.device(), calls...] { (kernels::dispatch("benchmark", device, calls), ...); };
  }

 private:
  void* allocate(int64_t bytes) {
    bytes_ += bytes;
    return buffers_.emplace_back(machine_.device(), bytes).data();
  }

  const Machine& machine_;
  std::vector<kernels::Buffer> buffers_;
  int64_t bytes_ = 0;
};

}  // namespace kernel_bench
