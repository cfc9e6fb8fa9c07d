// The counts of small programs whose work follows from arithmetic.
#include "count.h"

#include <gtest/gtest.h>

#include "gpt2.h"
#include "resnet.h"

namespace counts {
namespace {

using namespace lockstep;
using emulator::Work;

constexpr int64_t kSide = 8192;
constexpr int64_t kElements = kSide * kSide;

class Counting : public testing::Test {
 protected:
  void SetUp() override {
    if (!emulator::counts_kernel_bytes()) GTEST_SKIP() << "only a CHECKED build sees what kernels move";
    emulator::set_mode(emulator::Mode::kSampled);
  }

  static Tensor array(const Shape& shape, DType dtype = DType::BF16) {
    return empty(shape, {.dtype = dtype, .device = Device::cuda()});
  }

  static Count count_of(const bench::Run& run) {
    static bench::Run current;
    current = run;
    return count({"", [](const bench::Setup& setup) { setup.measure(current); }, {}}, true);
  }

  // Blocks differ by one round of their loop, so a sample is a few percent off.
  static void expect_about(int64_t counted, int64_t expected) {
    EXPECT_NEAR(static_cast<double>(counted), expected, 0.05 * expected);
  }
};

TEST_F(Counting, ASumMovesThreeArraysInVectors) {
  const Tensor a = array(kElements), b = array(kElements);
  const Count count = count_of([&] { a + b; });
  EXPECT_EQ(count.launches(), 1);
  EXPECT_EQ(count.peak_bytes, 6 * kElements);
  expect_about(count.own_bytes(&Work::bytes), 6 * kElements);
  EXPECT_EQ(count.own_bytes(&Work::scalar_bytes), 0);
  EXPECT_EQ(count.layout_copies(), 0);
}

TEST_F(Counting, AnOperandThatEveryBlockReadsCountsOnce) {
  const Tensor x = array({kElements / 1024, 1024}, DType::F32), bias = array(1024, DType::F32);
  expect_about(count_of([&] { x + bias; }).own_bytes(&Work::bytes), 8 * kElements);
}

TEST_F(Counting, ATransposeIsALayoutCopyOfSingleElements) {
  const Tensor x = array({kSide, kSide});
  const Count count = count_of([&] { x.transpose(0, 1).contiguous(); });
  expect_about(count.own_bytes(&Work::bytes), 4 * kElements);
  EXPECT_EQ(count.own_bytes(&Work::scalar_bytes), count.own_bytes(&Work::bytes));
  EXPECT_EQ(count.layout_copies(), 1);
  EXPECT_EQ(count_of([&] { x.transpose(0, 1).to(DType::F32); }).layout_copies(), 0);
}

TEST_F(Counting, OnlyLargeProductsWithOddRowsAreMisaligned) {
  // The library realigns none in true fp32.
  for (const auto& [rows, columns, expected] :
       {std::array<int64_t, 3>{1024, 1024, 0}, {1024, 1023, 1}, {8, 1023, 0}}) {
    const Tensor x = array({rows, 1024}, DType::F32), weight = array({columns, 1024}, DType::F32);
    const Count count = count_of([&] { linear(x, weight); });
    EXPECT_EQ(count.misaligned_gemms(), expected) << rows << " x " << columns;
    EXPECT_EQ(count.own_bytes(&Work::bytes), 0);
  }
}

TEST_F(Counting, ALayerOfOddWidthsHasNoMisalignedProducts) {
  for (const auto& [in, out] : {std::array<int64_t, 2>{1024, 1023}, {1021, 1024}, {1021, 1023}}) {
    const Tensor x = array({1024, in}).requires_grad_(), weight = array({out, in}).requires_grad_();
    const Tensor bias = array(out).requires_grad_(), seed = array({1024, out});
    const auto both_ways = [&] { grad(linear(x, weight, bias), {x, weight, bias}, {.grad_output = seed}); };
    EXPECT_EQ(count_of(both_ways).misaligned_gemms(), 0) << in << " to " << out;
  }
}

TEST_F(Counting, AttentionOverTenTimesTheTokensTakesAtMostTenTimesTheMemory) {
  // cuDNN takes no fp32, so that runs in blocks.
  for (const DType dtype : {DType::BF16, DType::F32}) {
    const auto peak = [&](int64_t tokens) {
      const Tensor x = array({1, 2, tokens, 64}, dtype).requires_grad_();
      static bench::Run run;
      run = [&] {
        grad(scaled_dot_product_attention(x, x, x, {.is_causal = true}), x, {.grad_output = x.detach()});
      };
      return count({"", [](const bench::Setup& setup) { setup.measure(run); }, {}}, false).peak_bytes;
    };
    EXPECT_LE(peak(10'240), 10 * peak(1024)) << dtype;
  }
}

TEST_F(Counting, AnUpdateOfTensorsOfManySizesMoves34BytesForEachParameter) {
  const Count count =
      counts::count(*std::ranges::find(bench::workloads(), "update_large", &bench::Workload::name), true);
  expect_about(count.own_bytes(&Work::bytes), 34 * int64_t{124'439'808});
}

TEST(Models, HaveTheirPublishedNumbersOfParameters) {
  const auto size_of = [](const nn::Module& model) {
    int64_t size = 0;
    for (const Tensor& parameter : model.parameters()) size += parameter.numel();
    return size;
  };
  EXPECT_EQ(size_of(bench::gpt2::Model({})), 124'439'808);
  EXPECT_EQ(size_of(bench::resnet::resnet18()), 11'689'512);
  EXPECT_EQ(size_of(bench::resnet::resnet50()), 25'557'032);
}

}  // namespace
}  // namespace counts
