// The grids that large inputs get on a GPU with 132 multiprocessors. No kernel runs, so size costs nothing.
#include <optional>

#include <gmock/gmock.h>

#include <lockstep/kernels/cuda/runtime/stream.h>

#include "emulator/counting.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

using testing::HasSubstr;

constexpr int64_t kMultiprocessors = 132;

class LaunchShapes : public testing::Test {
 protected:
  static Tensor array(const Shape& shape, DType dtype = BF16) {
    return empty(shape, {.dtype = dtype, .device = Device::cuda()});
  }

  static std::vector<emulator::Work> launches_of(const std::function<void()>& action) {
    emulator::record_work(true);
    action();
    emulator::record_work(false);
    return emulator::take_work();
  }

  static emulator::Work only_launch_of(const std::function<void()>& action) {
    const std::vector<emulator::Work> launches = launches_of(action);
    EXPECT_EQ(launches.size(), 1);
    return launches.at(0);
  }

 private:
  void SetUp() override {
    emulator::set_mode(emulator::Mode::kDry);
    guard_.emplace(kernels::cuda::Stream(Device::cuda()));
  }

  void TearDown() override {
    guard_.reset();
    empty_cache(Device::cuda());
    emulator::set_mode(emulator::Mode::kCompute);
  }

  std::optional<kernels::cuda::StreamGuard> guard_;
};

TEST_F(LaunchShapes, ABackwardThroughAllSlicesTouchesTheWholeOnlyAFewTimes) {
  constexpr int64_t kSteps = 200;
  const auto each_row = [](const Tensor& x) {
    std::vector<Tensor> rows(kSteps);
    for (int64_t t = 0; t < kSteps; ++t) rows[t] = x[t];
    return rows;
  };
  const std::function<std::vector<Tensor>(const Tensor&)> cuts[] = {
      [](const Tensor& x) { return x.split(1); }, [](const Tensor& x) { return x.chunk(kSteps); },
      [](const Tensor& x) { return x.unbind(); }, each_row};
  for (const auto& cut : cuts) {
    for (const bool is_leaf : {false, true}) {
      const Tensor x = array({kSteps, 256}, DType::F32).requires_grad_();
      const Tensor loss = stack(cut(is_leaf ? x : x * 2)).sum();
      int64_t threads = 0;
      for (const emulator::Work& work : launches_of([&] { loss.backward(); }))
        threads += work.blocks * work.threads + work.bytes;
      // A pass over the whole for each step would take 50 threads for each element.
      EXPECT_LE(threads, 8 * x.numel());
    }
  }
}

TEST_F(LaunchShapes, ReductionsStayParallelWhicheverDimIsLong) {
  constexpr int64_t kElements = 1 << 24;
  for (const int64_t rows :
       {int64_t{1}, int64_t{2}, int64_t{64}, int64_t{4096}, kElements / 64, kElements / 2}) {
    const Tensor x = array({rows, kElements / rows});
    for (const int dim : {0, 1}) {
      for (const auto& launches : {launches_of([&] { x.sum(dim); }), launches_of([&] { x.argmax(dim); })}) {
        EXPECT_GE(launches.front().blocks, 3 * kMultiprocessors) << x.shape() << " along " << dim;
        EXPECT_LE(launches.size(), 3) << x.shape() << " along " << dim;
        // A pass leaves one value per thread at most, and no thread of the next may be left with many.
        for (size_t i = 1; i < launches.size(); ++i) {
          const auto threads = [&](size_t pass) { return launches[pass].blocks * launches[pass].threads; };
          const int64_t left = dim == 0 && i == 1 ? threads(0) : launches[i - 1].blocks;
          EXPECT_LE(left, 64 * threads(i)) << x.shape() << " along " << dim;
        }
      }
    }
  }
}

TEST_F(LaunchShapes, RowsAreReducedByPacks) {
  const Tensor x = array({256, 32128});
  EXPECT_THAT(launches_of([&] { x.sum(1); }).front().name, HasSubstr("Packs<"));
  EXPECT_THAT(launches_of([&] { x.amax(1); }).front().name, HasSubstr("Packs<"));
  EXPECT_THAT(launches_of([&] { x.argmax(1); }).front().name, HasSubstr("Packs<"));
}

TEST_F(LaunchShapes, BroadcastsMixedTypesAndPermutedHeadsMovePacks) {
  const Tensor x = array({64, 64, 14, 14});
  const Tensor heads = array({8, 64, 8, 64}).transpose(1, 2);
  for (const Tensor& other : {array({}), array({64, 1, 1}), array(x.shape(), F32)})
    EXPECT_THAT(only_launch_of([&] { x* other; }).name, HasSubstr("rows_kernel")) << other.shape();
  EXPECT_THAT(only_launch_of([&] { heads.contiguous(); }).name, HasSubstr("rows_kernel"));
}

TEST_F(LaunchShapes, OneLayersActivationsReachEveryMultiprocessor) {
  const Tensor x = array({256, 512});
  EXPECT_GE(only_launch_of([&] { relu(x); }).blocks, kMultiprocessors);
  EXPECT_GE(only_launch_of([&] { rms_norm(array({512, 512}, F32), 512); }).blocks, kMultiprocessors);
}

TEST_F(LaunchShapes, FewHugeSetsOfANormAreSharedAmongBlocks) {
  const Tensor x = array({2, 4, 1024, 1024});
  for (const auto& launches : {launches_of([&] { group_norm(x, 1); }),
                               launches_of([&] { batch_norm(x, {}, {}, {}, {}, {.training = true}); })}) {
    ASSERT_EQ(launches.size(), 3);
    EXPECT_GE(launches.front().blocks, kMultiprocessors);
    EXPECT_GE(launches.back().blocks, kMultiprocessors);
  }
}

}  // namespace
}  // namespace lockstep::test
