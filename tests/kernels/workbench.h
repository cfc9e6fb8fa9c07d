// Runs kernel calls on raw arrays, once on the CPU and once on a GPU, and compares what they wrote.
#pragma once

#include <algorithm>
#include <functional>
#include <random>
#include <vector>

#include <gtest/gtest.h>

#include <lockstep/kernels/calls/convolution.h>
#include <lockstep/kernels/calls/gemm.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep::kernels::test {

constexpr DType kFloatingDTypes[] = {DType::F32, DType::F16, DType::BF16, DType::F64};

class Workbench {
 public:
  /// Arrays start `shift` elements past an aligned address.
  Workbench(Device device, int shift) : device_(device), shift_(shift) {}

  Device device() const { return device_; }

  template <class Call>
  void run(const Call& call) {
    dispatch("test", device_, call);
  }

  /// Multiples of 1/64 between -2 and 2, which every floating-point dtype holds and fp32 sums exactly.
  /// Integers are from 0 to 4. The array is compared afterwards.
  void* random(DType dtype, int64_t count) {
    std::vector<char> bytes(count * element_size(dtype));
    for (int64_t i = 0; i < count; ++i) {
      const auto draw = static_cast<double>(engine_() % (is_floating_point(dtype) ? 257 : 5));
      store(bytes.data(), dtype, i, is_floating_point(dtype) ? draw / 64 - 2 : draw);
    }
    void* data = output(dtype, count);
    runtime(device_).write(data, bytes.data(), bytes.size());
    return data;
  }

  /// Uninitialised, and compared afterwards.
  void* output(DType dtype, int64_t count) {
    void* start = buffers_.emplace_back(device_, (count + shift_) * element_size(dtype)).data();
    watch(advance(start, dtype, shift_), dtype, count);
    return watched_.back().data;
  }

  /// A copy of `rows` on the device, which is compared only if it is watched.
  template <class Row>
  Row* table(const std::vector<Row>& rows) {
    Row* data = buffers_.emplace_back(device_, rows.size() * sizeof(Row)).template data<Row>();
    runtime(device_).write(data, rows.data(), rows.size() * sizeof(Row));
    return data;
  }

  void watch(void* data, DType dtype, int64_t count) { watched_.push_back({data, dtype, count}); }

  testing::AssertionResult matches(const Workbench& expected) const {
    for (size_t a = 0; a < watched_.size(); ++a) {
      const Array& array = watched_[a];
      const std::vector<char> ours = read(array);
      const std::vector<char> theirs = expected.read(expected.watched_[a]);
      for (int64_t i = 0; ours != theirs && i < array.count; ++i) {
        const auto got = load<double>(ours.data(), array.dtype, i);
        const auto wanted = load<double>(theirs.data(), array.dtype, i);
        if (got == wanted || (std::isnan(got) && std::isnan(wanted))) continue;
        if (std::isfinite(wanted) &&
            std::abs(got - wanted) <= tolerance(array.dtype) * std::max(1.0, std::abs(wanted)))
          continue;
        return testing::AssertionFailure()
               << "element " << i << " of array " << a << " (" << array.dtype << ") is " << got << " on "
               << device_ << " and " << wanted << " on " << expected.device_;
      }
    }
    return testing::AssertionSuccess();
  }

 private:
  struct Array {
    void* data;
    DType dtype;
    int64_t count;
  };

  /// Two units in the last place of a 16-bit type. Wider types also differ in the order of their sums.
  static double tolerance(DType dtype) {
    if (dtype == DType::F16) return 0x1p-9;
    if (dtype == DType::BF16) return 0x1p-6;
    return dtype == DType::F32 ? 1e-4 : dtype == DType::F64 ? 1e-11 : 0;
  }

  std::vector<char> read(const Array& array) const {
    std::vector<char> bytes(array.count * element_size(array.dtype));
    runtime(device_).read(bytes.data(), array.data, bytes.size());
    return bytes;
  }

  Device device_;
  int shift_;
  std::minstd_rand engine_;
  std::vector<Buffer> buffers_;
  std::vector<Array> watched_;
};

using Work = std::function<void(Workbench&)>;

inline testing::AssertionResult agrees_with_cpu(const Work& work, int shift) {
  Workbench cpu(Device::cpu(), shift);
  Workbench gpu(Device::cuda(), shift);
  work(cpu);
  work(gpu);
  return gpu.matches(cpu) << ", with arrays shifted by " << shift;
}

/// On aligned arrays, and then on misaligned ones.
inline testing::AssertionResult agrees_with_cpu(const Work& work) {
  const testing::AssertionResult verdict = agrees_with_cpu(work, 0);
  return verdict ? agrees_with_cpu(work, 1) : verdict;
}

/// Gives `call` its arrays, with `gap` unused elements after each row of the inputs.
inline Work product(const Gemm& sizes, bool with_bias = false, int64_t gap = 0) {
  return [=](Workbench& bench) {
    Gemm call = sizes;
    const auto fill = [&](Matrix& matrix, int64_t rows, int64_t columns) {
      matrix.row_stride = (matrix.transposed ? rows : columns) + gap;
      matrix.batch_stride = matrix.row_stride * (matrix.transposed ? columns : rows);
      matrix.data = bench.random(call.dtype, call.batch * matrix.batch_stride);
    };
    fill(call.a, call.m, call.k);
    fill(call.b, call.k, call.n);
    if (with_bias) call.bias = bench.random(call.dtype, call.n);
    const int64_t count = call.batch * call.m * call.n;
    call.out =
        call.accumulate ? bench.random(call.out_dtype(), count) : bench.output(call.out_dtype(), count);
    bench.run(call);
  };
}

inline SlidingWindow window(int64_t input, int64_t size, int64_t stride = 1, int64_t padding = 0,
                            int64_t dilation = 1) {
  return {input,   (input + 2 * padding - dilation * (size - 1) - 1) / stride + 1, size, stride, padding,
          dilation};
}

/// A convolution and both of its gradients.
inline Work convolutions(DType dtype, const ConvGeometry& g) {
  return [=](Workbench& bench) {
    using enum Convolution::Result;
    const int64_t x_count = g.batch * g.in_channels * g.in_pixels();
    const int64_t w_count = g.out_channels * g.patch();
    const int64_t y_count = g.batch * g.out_channels * g.out_pixels();
    void* x = bench.random(dtype, x_count);
    void* w = bench.random(dtype, w_count);
    void* y = bench.random(dtype, y_count);
    bench.run(Convolution{Y, dtype, g, x, w, bench.output(dtype, y_count)});
    bench.run(Convolution{X, dtype, g, bench.output(dtype, x_count), w, y});
    bench.run(Convolution{W, dtype, g, x, bench.output(dtype, w_count), y});
  };
}

}  // namespace lockstep::kernels::test
