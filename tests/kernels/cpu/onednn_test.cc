// The CPU's products with oneDNN and without it. ctest's `onednn` also runs the ops' tests with it forced.
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <lockstep/kernels/cpu/convolution_onednn.h>
#include <lockstep/kernels/cpu/onednn/matmul.h>
#include <lockstep/kernels/cpu/onednn/primitive.h>
#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/math/element.h>

#include "support/device.h"

namespace lockstep::kernels::cpu::onednn {
namespace {

/// A product with arrays of its own, which start `shift` elements past an aligned address and have `gap`
/// unused elements after each row.
class Problem {
 public:
  /// With `exact`, the values are small integers, whose sums are exact in any order.
  Problem(const Gemm& sizes, bool with_bias, int64_t gap, int64_t shift, bool exact)
      : call_(sizes), shift_(shift), exact_(exact) {
    const auto fill = [&](Matrix& matrix, int64_t rows, int64_t columns) {
      matrix.row_stride = (matrix.transposed ? rows : columns) + gap;
      matrix.batch_stride = matrix.row_stride * (matrix.transposed ? columns : rows);
      matrix.data = random(call_.dtype, call_.batch * matrix.batch_stride);
    };
    fill(call_.a, call_.m, call_.k);
    fill(call_.b, call_.k, call_.n);
    if (with_bias) call_.bias = random(call_.dtype, call_.n);
    out_count_ = call_.batch * call_.m * call_.n;
    call_.out = random(call_.out_dtype(), out_count_);
  }

  const Gemm& call() const { return call_; }

  /// The bytes of `out`, gaps included, after the product.
  std::string result(Use with) {
    set_use(with);
    call_.on_cpu();
    return {static_cast<const char*>(call_.out),
            static_cast<size_t>(out_count_ * element_size(call_.out_dtype()))};
  }

 private:
  void* random(DType dtype, int64_t count) {
    const size_t size = element_size(dtype);
    char* data = buffers_.emplace_back(Device::cpu(), (count + shift_) * size).data<char>() + shift_ * size;
    // A prime number of values is repeated, since this code is not optimised.
    constexpr int64_t kPeriod = 1009;
    for (int64_t i = 0; i < std::min(count, kPeriod); ++i) {
      const double value = static_cast<double>(engine_() % 7) - 3;
      store(data, dtype, i, exact_ ? value : std::exp(3 * value) * (i % 3 == 0 ? -2 : 1));
    }
    for (int64_t i = kPeriod; i < count; i += kPeriod)
      std::memcpy(data + i * size, data, std::min(kPeriod, count - i) * size);
    return data;
  }

  Gemm call_;
  int64_t shift_;
  bool exact_;
  int64_t out_count_ = 0;
  std::minstd_rand engine_;
  std::vector<Buffer> buffers_;
};

/// A result whose last bits show the order of its sums.
std::string rounded_result(const Gemm& sizes, int64_t shift = 0) {
  return Problem(sizes, false, 0, shift, false).result(Use::Always);
}

class OneDnn : public testing::Test {
 protected:
  void SetUp() override {
    if (!lockstep::test::device().is_cpu()) GTEST_SKIP() << "only the CPU uses oneDNN";
    if (library() == nullptr) GTEST_SKIP() << why_no_library();
  }
  void TearDown() override {
    set_use(use_);
    set_num_threads(threads_);
  }

 private:
  Use use_ = use();
  int threads_ = get_num_threads();
};

TEST(OneDnnRule, FollowsTheProcessorTheBuildAndTheShape) {
  const Product f32{.m = 512, .n = 768, .k = 768};
  const Product bf16{.dtype = DType::BF16, .m = 512, .n = 768, .k = 768};
  const Machine skylake{.has_avx512 = true, .is_intel = true, .eigen_has_avx512 = true};
  const Machine zen4{.has_avx512 = true, .has_bf16 = true, .eigen_has_avx512 = true};
  const Machine zen4_portable{.has_avx512 = true, .has_bf16 = true};
  EXPECT_FALSE(wins(f32, {.is_intel = true}) || wins(bf16, {.is_intel = true}));
  EXPECT_TRUE(wins(f32, skylake) && !wins(bf16, skylake));
  EXPECT_TRUE(!wins(f32, zen4) && wins(bf16, zen4));
  EXPECT_TRUE(wins(f32, zen4_portable) && wins(bf16, zen4_portable));
  for (DType dtype : {DType::F32, DType::BF16}) {
    EXPECT_FALSE(wins({.dtype = dtype, .m = 64, .n = 64, .k = 100}, zen4_portable));
    EXPECT_FALSE(wins({.dtype = dtype, .m = 1, .n = 4096, .k = 4096}, zen4_portable));
  }
}

TEST_F(OneDnn, TakesAProductOnlyWhenItShould) {
  for (DType dtype : {DType::F32, DType::BF16}) {
    // Without AVX-512, oneDNN may have only its reference loops for bf16.
    if (dtype == DType::BF16 && !Machine::current().has_avx512) continue;
    for (int flags = 0; flags < 8; ++flags) {
      const Problem problem({.dtype = dtype,
                             .m = 9,
                             .n = 7,
                             .k = 5,
                             .a = {.transposed = (flags & 1) != 0},
                             .b = {.transposed = (flags & 2) != 0}},
                            false, flags & 4, 0, true);
      const Gemm& call = problem.call();
      std::vector<float> out(call.m * 10);
      const Product product = tile_of(call, 0, 0, 0, call.m, call.n, out.data(), 10);
      for (Use with : {Use::Never, Use::WhereItWins, Use::Always}) {
        set_use(with);
        EXPECT_EQ(try_multiply_add(product), with == Use::Always) << dtype << " " << flags;
      }
      const auto at = [&](const Matrix& x, int64_t i, int64_t j) {
        return load<float>(x.data, dtype, x.transposed ? j * x.row_stride + i : i * x.row_stride + j);
      };
      std::vector<float> expected(out.size());
      for (int64_t i = 0; i < call.m; ++i) {
        for (int64_t j = 0; j < call.n; ++j) {
          for (int64_t l = 0; l < call.k; ++l) expected[i * 10 + j] += at(call.a, i, l) * at(call.b, l, j);
        }
      }
      EXPECT_EQ(out, expected) << dtype << " " << flags;
    }
  }
}

TEST_F(OneDnn, ExactProductsEqualEigensInEveryForm) {
  // Vectors, a batch, several tiles, a k that takes two primitives, and one large enough for our panels.
  const std::array<int64_t, 4> shapes[] = {{1, 1, 35, 7},      {1, 35, 1, 7},    {1, 6, 5, 1},
                                           {3, 33, 70, 19},    {1, 530, 975, 3}, {1, 18, 50, 2101},
                                           {1, 131, 301, 1030}};
  for (DType dtype : {DType::F32, DType::BF16, DType::F16}) {
    for (const auto& [batch, m, n, k] : shapes) {
      for (int flags = 0; flags < 12; ++flags) {
        const int form = flags / 4;  // with a bias, wide, or accumulating
        const Gemm sizes{.dtype = dtype,
                         .batch = batch,
                         .m = m,
                         .n = n,
                         .k = k,
                         .a = {.transposed = (flags & 1) != 0},
                         .b = {.transposed = (flags & 2) != 0},
                         .accumulate = form == 2,
                         .alpha = flags % 3 == 0 ? -0.5 : 1,
                         .wide_out = form != 0};
        const auto result = [&](Use with) {
          return Problem(sizes, form == 0, flags % 5, 1, true).result(with);
        };
        EXPECT_TRUE(result(Use::Always) == result(Use::Never))
            << dtype << " " << m << " x " << n << " x " << k << ", flags " << flags;
      }
    }
  }
}

TEST_F(OneDnn, ExactConvolutionsOfEveryKindEqualOurOwn) {
  const auto window = [](int64_t input, int64_t size, int64_t stride = 1, int64_t padding = 0,
                         int64_t dilation = 1) {
    return SlidingWindow{input,   (input + 2 * padding - dilation * (size - 1) - 1) / stride + 1,
                         size,    stride,
                         padding, dilation};
  };
  set_num_threads(2);
  for (ConvGeometry g : {ConvGeometry{3, 32, 48, 1, window(6, 1), window(5, 1)},
                         ConvGeometry{2, 16, 32, 1, window(7, 1, 2), window(6, 1, 2)},
                         ConvGeometry{3, 3, 20, 1, window(12, 7, 2, 3), window(11, 7, 2, 3)},
                         ConvGeometry{2, 17, 16, 1, window(9, 3, 1, 2, 2), window(8, 3, 1, 1)},
                         ConvGeometry{1, 32, 64, 2, window(8, 4, 2, 1), window(8, 4, 2, 1)},
                         ConvGeometry{2, 256, 264, 1, window(3, 3, 2, 1), window(2, 3, 1, 1)},
                         ConvGeometry{2, 16, 16, 16, window(6, 3, 1, 1), window(6, 3, 1, 1)}}) {
    for (int flags = 0; flags < 12; ++flags) {
      g.channels_last = (flags & 1) != 0;
      const DType dtype = (flags & 2) != 0 && Machine::current().has_avx512 ? DType::BF16 : DType::F32;
      const auto arrays_after = [&](Use with) {
        std::array<std::string, 3> arrays;
        const int64_t counts[] = {g.batch * g.in_channels * g.in_pixels(), g.out_channels * g.patch(),
                                  g.batch * g.out_channels * g.out_pixels()};
        std::minstd_rand engine;
        for (int i = 0; i < 3; ++i) {
          arrays[i].resize(counts[i] * element_size(dtype));
          for (int64_t at = 0; at < counts[i]; ++at)
            store(arrays[i].data(), dtype, at, static_cast<double>(engine() % 3) - 1);
        }
        const Convolution call{static_cast<Convolution::Result>(flags / 4),
                               dtype,
                               g,
                               arrays[0].data(),
                               arrays[1].data(),
                               arrays[2].data()};
        set_use(with);
        with == Use::Never ? call.on_cpu() : [&] {
          EXPECT_TRUE(try_convolve_with_onednn(call)) << g.in_channels << ", flags " << flags;
        }();
        return arrays;
      };
      EXPECT_TRUE(arrays_after(Use::Always) == arrays_after(Use::Never))
          << g.in_channels << ", flags " << flags;
    }
  }
}

TEST_F(OneDnn, BitsDoNotDependOnAddresses) {
  for (DType dtype : {DType::F32, DType::BF16}) {
    for (int flags = 0; flags < 8; ++flags) {
      const Gemm sizes{.dtype = dtype,
                       .m = flags < 4 ? 64 : 45,
                       .n = flags < 4 ? 128 : 211,
                       .k = 528,
                       .a = {.transposed = (flags & 1) != 0},
                       .b = {.transposed = (flags & 2) != 0},
                       .wide_out = true};
      const std::string aligned = rounded_result(sizes);
      for (int64_t shift : {1, 4, 8, 16})
        EXPECT_TRUE(rounded_result(sizes, shift) == aligned) << dtype << " " << flags << " " << shift;
    }
  }
}

TEST_F(OneDnn, BitsAreTheSameInAParallelRegionAndInAChildOfFork) {
  set_num_threads(3);
  for (DType dtype : {DType::F32, DType::BF16}) {
    const Gemm sizes{.dtype = dtype, .m = 70, .n = 200, .k = 900, .wide_out = true};
    const std::string expected = rounded_result(sizes);
    EXPECT_EQ(get_num_threads(), 3);

    std::atomic<int> equal = 0;
    parallel_for(3, kGrain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) equal += rounded_result(sizes) == expected ? 1 : 0;
    });
    EXPECT_EQ(equal, 3);

    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      rounded_result({.dtype = dtype, .m = 71, .n = 201, .k = 90});  // a primitive that the parent lacks
      _exit(rounded_result(sizes) == expected ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0) << dtype;
  }
}

TEST_F(OneDnn, TheCacheForgetsTheKeyThatWasAskedForLongestAgo) {
  const auto is_new = [](int64_t number) {
    const int64_t key[] = {-1, number};
    bool described = false;
    Primitive::find(key, [&] {
      described = true;
      return Owned(nullptr, nullptr);
    });
    return described;
  };
  for (int i = 0; i < Primitive::kMostCached; ++i) is_new(i);
  EXPECT_FALSE(is_new(0));
  EXPECT_TRUE(is_new(Primitive::kMostCached));
  EXPECT_FALSE(is_new(0));
  EXPECT_TRUE(is_new(1));
}

}  // namespace
}  // namespace lockstep::kernels::cpu::onednn

// Our declarations against oneDNN's own.
#if __has_include(<oneapi/dnnl/dnnl_types.h>)
#include <oneapi/dnnl/dnnl_types.h>
#include <oneapi/dnnl/dnnl_version.h>

namespace lockstep::kernels::cpu::onednn {

static_assert(kOutOfMemory == dnnl_out_of_memory && kCpuEngine == dnnl_cpu &&
              kInOrderStream == dnnl_stream_in_order);
static_assert(kTypeOfDestination == dnnl_data_type_undef && kBF16 == dnnl_bf16 && kF32 == dnnl_f32);
static_assert(kSequentialRuntime == DNNL_RUNTIME_SEQ && kOpenMpRuntime == DNNL_RUNTIME_OMP);
static_assert(kCallersScratchpad == dnnl_scratchpad_mode_user && kStrictMath == dnnl_fpmath_mode_strict);
static_assert(kQueryImplementation == dnnl_query_impl_info_str &&
              kQueryArgumentLayout == dnnl_query_exec_arg_md);
static_assert(kMostDimensions == DNNL_MAX_NDIMS && kAnyFormat == dnnl_format_tag_any);
static_assert(kForwardTraining == dnnl_forward_training && kDirectConvolution == dnnl_convolution_direct);
static_assert(Role::SourceGradient == Role{DNNL_ARG_DIFF_SRC} &&
              Role::DestinationGradient == Role{DNNL_ARG_DIFF_DST} &&
              Role::WeightsGradient == Role{DNNL_ARG_DIFF_WEIGHTS});
static_assert(Role::Source == Role{DNNL_ARG_SRC} && Role::Weights == Role{DNNL_ARG_WEIGHTS} &&
              Role::Destination == Role{DNNL_ARG_DST} && Role::Scratchpad == Role{DNNL_ARG_SCRATCHPAD});
static_assert(sizeof(Argument) == sizeof(dnnl_exec_arg_t) && sizeof(Version) == sizeof(dnnl_version_t));
static_assert(offsetof(Version, cpu_runtime) == offsetof(dnnl_version_t, cpu_runtime));
#if DNNL_VERSION_MAJOR == 2
static_assert(sizeof(Version2Layout) >= sizeof(dnnl_memory_desc_t) &&
              sizeof(Version2Matmul) >= sizeof(dnnl_matmul_desc_t) &&
              sizeof(Version2Convolution) >= sizeof(dnnl_convolution_desc_t));
#endif

}  // namespace lockstep::kernels::cpu::onednn
#endif
