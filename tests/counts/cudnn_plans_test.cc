// The real cuDNN plans our convolutions and attention for cards that are only described to it. That shows
// that it accepts our graphs and has an engine that passes our filter. It shows nothing about results, since
// no plan runs.
#include <random>

#include <gtest/gtest.h>

#include "emulator/counting.h"
#include "emulator/cudnn_library.h"
#include "emulator/emulator.h"
#include "workloads.h"

namespace counts {
namespace {

using namespace lockstep;

constexpr std::array kCards = {emulator::Card{"H100", 90, 132, 232448, 32, 2048, 52428800},
                               emulator::Card{"A100", 80, 108, 166912, 32, 2048, 41943040},
                               emulator::Card{"RTX4090", 89, 128, 101376, 24, 1536, 75497472}};

struct Precision {
  DType dtype;
  bool tf32 = false;
};

constexpr std::array kPrecisions = {Precision{DType::BF16}, Precision{DType::F16}, Precision{DType::F32},
                                    Precision{DType::F32, true}};

// Plans are remembered by device, so each card is a device of its own.
class RealCudnn : public testing::TestWithParam<int> {
 protected:
  RealCudnn() {
    emulator::set_mode(emulator::Mode::kDry);
    emulator::plan_for_card(kCards[GetParam()]);
  }
  ~RealCudnn() override { empty_cache(gpu_); }

  struct Planned {
    int64_t convolutions;
    int64_t on_tensor_cores;
  };

  static Planned plan_without_fallbacks(const bench::Run& run) {
    const emulator::Counters before = emulator::counters();
    EXPECT_EQ(bench::count_fallbacks(run), 0);
    const emulator::Counters after = emulator::counters();
    return {after.convolutions - before.convolutions,
            after.tensor_core_convolutions - before.tensor_core_convolutions};
  }

  emulator::FaultGuard card_{{.architecture = kCards[GetParam()].architecture}};
  Device gpu_ = Device::cuda(GetParam());
};

TEST_P(RealCudnn, PlansTheWorkloadsConvolutions) {
  // A ResNet has three for each layer, less the gradient of the images.
  for (const auto& [name, convolutions] :
       {std::pair{"wgan_gp_iteration", 125}, {"resnet18_step", 3 * 20 - 1}, {"resnet50_step", 3 * 53 - 1}}) {
    for (const Precision precision : kPrecisions) {
      SCOPED_TRACE(testing::Message()
                   << name << " in " << precision.dtype << (precision.tf32 ? " with TF32" : ""));
      const amp::AllowTF32 tf32(precision.tf32);
      Planned planned{};
      std::ranges::find(bench::workloads(), name, &bench::Workload::name)
          ->start(
              {gpu_, precision.dtype, [&](const bench::Run& run) { planned = plan_without_fallbacks(run); }});
      EXPECT_EQ(planned.convolutions, convolutions);
      if (precision.dtype == DType::F32 && !precision.tf32) {
        EXPECT_EQ(planned.on_tensor_cores, 0);
      } else {
        EXPECT_GT(planned.on_tensor_cores, convolutions / 2);
      }
    }
  }
}

TEST_P(RealCudnn, PlansSeededRandomConvolutions) {
  std::mt19937 random(GetParam());
  const auto pick = [&](std::initializer_list<int64_t> choices) {
    return choices.begin()[random() % choices.size()];
  };
  for (int trial = 0; trial < 200; ++trial) {
    const Precision precision = kPrecisions[trial % kPrecisions.size()];
    const int64_t groups = pick({1, 1, 1, 2, 3, 32});
    const int64_t in = groups * pick({1, 3, 8, 20, 64});
    const int64_t out = groups * pick({1, 2, 8, 17, 64});
    const Size2d size{pick({1, 2, 3, 3, 5, 7}), pick({1, 3, 3, 4})};
    const Size2d stride{pick({1, 1, 2, 3}), pick({1, 1, 2})};
    const Size2d dilation{pick({1, 1, 1, 2}), pick({1, 1, 1, 3})};
    const Size2d padding{pick({0, size.height / 2}), pick({0, size.width / 2})};
    const bool transposed = pick({0, 0, 0, 1}) == 1;
    const auto array = [&](const Shape& shape) {
      // Some start one element past an aligned address, as a slice may.
      const int64_t shift = pick({0, 0, 0, 1});
      const Tensor memory = empty(shape.numel() + 1, {.dtype = precision.dtype, .device = gpu_});
      return memory.slice(0, shift, shift + shape.numel()).view(shape).detach().requires_grad_();
    };
    const Tensor x =
        array({pick({1, 2, 7, 32}), transposed ? out : in, pick({13, 14, 28, 57}), pick({10, 14, 31})})
            .to(trial % 8 < 4 ? MemoryFormat::Contiguous : MemoryFormat::ChannelsLast);
    const Tensor weight = array({out, in / groups, size.height, size.width});
    SCOPED_TRACE(testing::Message() << "trial " << trial << ": " << x.shape() << " with " << weight.shape());
    const amp::AllowTF32 tf32(precision.tf32);
    const Planned planned = plan_without_fallbacks([&] {
      const Tensor y =
          transposed ? conv_transpose2d(
                           x, weight, {},
                           {.stride = stride, .padding = padding, .groups = groups, .dilation = dilation})
                     : conv2d(x, weight, {},
                              {.stride = stride, .padding = padding, .dilation = dilation, .groups = groups});
      y.sum().backward();
    });
    EXPECT_EQ(planned.convolutions, 3);
  }
}

TEST_P(RealCudnn, HasEnginesForAttention) {
  if (!LOCKSTEP_WITH_CUDNN_FRONTEND) GTEST_SKIP() << "this build has no cudnn-frontend";
  struct Case {
    DType dtype;
    int64_t batch, heads, kv_heads, queries, keys, width;
    AttentionOptions options;
    int64_t backward_slices;
  };
  for (const Case& c :
       {Case{DType::BF16, 16, 12, 12, 1024, 1024, 64, {.is_causal = true}, 1},
        Case{DType::BF16, 1, 12, 12, 4096, 4096, 64, {.is_causal = true}, 4},
        Case{DType::BF16, 2, 32, 8, 8192, 8192, 128, {.is_causal = true, .enable_gqa = true}, 16},
        Case{DType::F16, 64, 12, 12, 197, 197, 64, {}, 1},
        Case{DType::F16, 3, 4, 1, 70, 300, 40, {.enable_gqa = true, .causal_lower_right = true}, 1}}) {
    SCOPED_TRACE(testing::Message() << c.queries << " queries");
    // The three are parts of one projection.
    const Tensor x =
        empty({c.batch, c.keys, c.heads + 2 * c.kv_heads, c.width}, {.dtype = c.dtype, .device = gpu_})
            .requires_grad_();
    const auto attend = [&] {
      const Tensor heads = x.transpose(1, 2);
      return scaled_dot_product_attention(heads.slice(1, 0, c.heads).slice(2, 0, c.queries),
                                          heads.slice(1, c.heads, c.heads + c.kv_heads),
                                          heads.slice(1, c.heads + c.kv_heads), c.options);
    };
    const auto train_and_infer = [&] {
      attend().sum().backward();
      const NoGrad no_grad;
      attend();
    };
    EXPECT_EQ(bench::count_fallbacks(train_and_infer), 0);
    const int64_t before = emulator::counters().attentions;
    attend().sum().backward();
    EXPECT_EQ(emulator::counters().attentions - before, 1 + c.backward_slices);
  }
}

// This shows that the test above can fail.
TEST_P(RealCudnn, DeclinesTheGradientOfWideHeadsExceptOnAnH100) {
  if (!LOCKSTEP_WITH_CUDNN_FRONTEND) GTEST_SKIP() << "this build has no cudnn-frontend";
  const Tensor x = empty({2, 2, 128, 256}, {.dtype = DType::BF16, .device = gpu_}).requires_grad_();
  EXPECT_EQ(bench::count_fallbacks([&] { scaled_dot_product_attention(x, x, x).sum().backward(); }),
            kCards[GetParam()].architecture == 90 ? 0 : 1);
}

INSTANTIATE_TEST_SUITE_P(Cards, RealCudnn, testing::Range<int>(0, kCards.size()),
                         [](const auto& card) { return kCards[card.param].name; });

}  // namespace
}  // namespace counts
