#include "support/support.h"

namespace lockstep::test {
namespace {

/// Half are 2 and a quarter 5, as padding would be; the rest are spread over `rows`.
Tensor skewed_indices(int64_t count, int64_t rows) {
  const Tensor choice = sample({count});
  return where(choice < 0, 2, where(choice < 0.5, 5, integers({count}, 0, rows)));
}

Tensor table_gradient(In indices, In seed, int64_t rows, std::optional<int64_t> padding = {}) {
  const Tensor table =
      zeros({rows, seed.size(1)}, {.dtype = seed.dtype(), .device = seed.device(), .requires_grad = true});
  embedding(indices, table, padding).backward({.gradient = seed});
  return table.grad();
}

TEST(EmbeddingGradient, SumsRareAndHeavilyRepeatedRows) {
  constexpr int64_t kRows = 40;
  for (const Shape& shape :
       {Shape{1, 3}, Shape{16, 8}, Shape{257, 8}, Shape{300, 5}, Shape{0, 3}, Shape{3, 0}}) {
    const Tensor indices = skewed_indices(shape[0], kRows);
    const Tensor seed = integers(shape, -8, 9, F64);  // whose sums are exact
    const Tensor expected = matmul((counting({kRows, 1}) == indices).to(F64), seed);
    for (const DType dtype : kFloatingTypes) {
      EXPECT_TRUE(matches(table_gradient(indices, seed.to(dtype), kRows), expected, 0))
          << shape << " of " << dtype;
    }
    EXPECT_TRUE(
        matches(table_gradient(indices.to(I32), seed, kRows, 2), expected * (counting({kRows, 1}) != 2), 0));
  }
}

TEST(EmbeddingGradient, HasTheSameBitsOnAnyDeviceWithAnyThreads) {
  const Tensor indices = skewed_indices(4200, 300);
  const Tensor seed = sample({4200, 16}, F32);
  const int previous = get_num_threads();
  set_num_threads(1);
  const Tensor expected = table_gradient(indices.to(Device::cpu()), seed.to(Device::cpu()), 300);
  set_num_threads(3);
  const Tensor actual = table_gradient(indices, seed, 300);
  set_num_threads(previous);
  EXPECT_TRUE(identical(actual, expected));
}

TEST(EmbeddingGradient, CanBeDifferentiatedAndSparesThePaddingRowEvenThen) {
  const Tensor indices = vec({0, 2, 2, 1, 0, 2}, I64).view({2, 3});
  EXPECT_TRUE(behaves({[&](In table) { return square(embedding(indices, table)); }, sample({4, 3})}));
  const Tensor table = sample({4, 1}).requires_grad_();
  const Tensor seed = ones({2, 3, 1}, on_device(F64)).requires_grad_();
  const Tensor slope =
      grad(embedding(indices, table, -2), table, {.grad_output = seed, .create_graph = true});
  EXPECT_TRUE(equals(slope, {2, 1, 0, 0}));
  EXPECT_TRUE(equals(grad(slope.sum(), seed), {1, 0, 0, 1, 1, 0}));
}

}  // namespace
}  // namespace lockstep::test
