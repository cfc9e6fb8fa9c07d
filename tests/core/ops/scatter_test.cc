// The gradients of gathers, at the sizes where each way of summing them takes over.

#include "support/support.h"

namespace lockstep::test {
namespace {

/// With small integers as terms, so that every order gives the same sum.
Verdict scatters_like_a_loop(const Shape& shape, int dim, In index, const std::function<Tensor(In)>& pick,
                             DType dtype = F32) {
  const Tensor seed = integers(index.shape(), -2, 3).to(dtype);
  const Values places = values(index);
  const Values terms = values(seed);
  Values expected(shape.numel());
  size_t term = 0;
  for_each_index(index.shape(), [&](Shape at) {
    at[dim] = static_cast<int64_t>(places[term]);
    int64_t offset = 0;
    for (int d = 0; d < shape.size(); ++d) offset = offset * shape[d] + at[d];
    expected[offset] += terms[term++];
  });
  const Tensor x = channels_last(zeros(shape, on_device(dtype))).requires_grad_();
  pick(x).backward({.gradient = seed});
  return equals(x.grad(), expected);
}

TEST(Scatter, LongLinesGetEveryTerm) {
  // Only the CPU's ways depend on more length than this.
  const int64_t length = device().is_cpu() ? 9000 : 300;
  for (const int64_t size : {int64_t{3}, 3 * length}) {
    for (const int64_t spread : {int64_t{1}, size}) {
      const Tensor line = integers({1, length}, size - spread, size);
      EXPECT_TRUE(scatters_like_a_loop({2, size}, 1, line, [&](In x) { return x.gather(1, line); }))
          << size << ' ' << spread;
      const Tensor columns = integers({length, 2}, 0, spread);
      EXPECT_TRUE(scatters_like_a_loop(
          {size, 3}, 0, columns, [&](In x) { return x.gather(0, columns); }, F64))
          << size << ' ' << spread;
    }
  }
}

TEST(Scatter, WholeRowsGetEveryTermAlongAnyDimension) {
  const Shape shape{3, 2, 3, 4};
  for (int dim = 0; dim < 4; ++dim) {
    const Tensor index = integers({70}, 0, shape[dim]);
    Shape along{1, 1, 1, 1};
    Shape all = shape;
    along[dim] = all[dim] = index.numel();
    EXPECT_TRUE(scatters_like_a_loop(
        shape, dim, index.view(along).expand(all), [&](In x) { return x.index_select(dim, index); }, BF16))
        << dim;
  }
}

TEST(Scatter, TheBitsDoNotDependOnTheNumberOfThreads) {
  if (device().is_cuda()) GTEST_SKIP() << "the threads are the CPU's";
  const int threads = get_num_threads();
  for (const Shape& shape : {Shape{5, 1}, Shape{50'000, 1}, Shape{100, 8}}) {
    const Tensor x = sample(shape, F32).requires_grad_();
    const Tensor index = integers({20'000}, 0, shape[0]);
    const Tensor seed = sample({20'000, shape[1]}, F32);
    const auto gradient = [&](int count) {
      set_num_threads(count);
      return grad(x.index_select(0, index), x, {.grad_output = seed});
    };
    EXPECT_TRUE(identical(gradient(3), gradient(1))) << shape;
  }
  set_num_threads(threads);
}

}  // namespace
}  // namespace lockstep::test
