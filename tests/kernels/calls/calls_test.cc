// Every CUDA kernel against the CPU backend, at the sizes and alignments that choose its paths. Both are
// checked against arithmetic and PyTorch through the public API, on smaller inputs.
#include <lockstep/kernels/calls/accumulate_many.h>
#include <lockstep/kernels/calls/copy_pieces.h>
#include <lockstep/kernels/calls/for_each.h>
#include <lockstep/kernels/calls/indexing.h>
#include <lockstep/kernels/calls/map.h>
#include <lockstep/kernels/calls/normalize_second.h>
#include <lockstep/kernels/calls/pooling.h>
#include <lockstep/kernels/calls/random.h>
#include <lockstep/kernels/calls/reduce.h>
#include <lockstep/kernels/calls/softmax.h>
#include <lockstep/kernels/calls/update.h>
#include <lockstep/kernels/math/formulas.h>

#include "kernels/workbench.h"
#include "support/device.h"

namespace lockstep::kernels::test {
namespace {

using enum DType;

class CudaCalls : public testing::Test {
  void SetUp() override {
    if (lockstep::test::device().is_cpu()) GTEST_SKIP() << "there is no second backend to compare with";
  }
};

struct Formula {
  int index;
  int arity;
  formula::Kind kind;
};

template <class F>
Formula describe() {
  return {formula::Formulas::index_of<F>(), F::kArity, F::kKind};
}

template <class... F>
std::vector<Formula> describe_all(formula::List<F...> /*formulas*/) {
  return {describe<F>()...};
}

Work map(Formula f, DType in, DType out, int64_t count) {
  return [=](Workbench& bench) {
    const Shape unit = 1;
    Map call{
        .formula = f.index, .compute = compute_dtype(in), .out = bench.output(out, count), .out_dtype = out};
    std::array<const Shape*, 4> strides{&unit};
    for (int a = 0; a < f.arity; ++a) {
      call.inputs[a] = {bench.random(in, count), in};
      strides[1 + a] = &unit;
    }
    call.walk = {count, strides};
    bench.run(call);
  };
}

TEST_F(CudaCalls, EveryFormulaAgreesInEveryType) {
  for (const Formula& f : describe_all(formula::Formulas())) {
    for (DType dtype : {F32, F16, BF16, F64, I64}) {
      if (dtype == I64 && f.kind == formula::Kind::Real) continue;
      EXPECT_TRUE(agrees_with_cpu(map(f, dtype, f.kind == formula::Kind::Predicate ? Bool : dtype, 77)))
          << "formula " << f.index;
    }
  }
}

TEST_F(CudaCalls, EveryFormulaAgreesOnRowsThatAreBroadcastOrOfMixedTypes) {
  for (const Formula& f : describe_all(formula::Formulas())) {
    if (f.kind == formula::Kind::Predicate) continue;
    EXPECT_TRUE(agrees_with_cpu([&](Workbench& bench) {
      const Shape shape{3, 5, 12};
      const Shape out = contiguous_strides(shape);
      const Shape permuted{12, 36, 1};
      const Shape by_row{0, 1, 0};
      const Shape by_column{0, 0, 1};
      const DType dtype = kFloatingDTypes[f.index % 3];
      bench.run(Map{f.index,
                    F32,
                    bench.output(dtype, shape.numel()),
                    dtype,
                    {{bench.random(BF16, shape.numel()), BF16},
                     {bench.random(F16, 5), F16},
                     {bench.random(F32, 12), F32}},
                    {shape, {&out, &permuted, &by_row, &by_column}}});
    })) << "formula "
        << f.index;
  }
}

TEST_F(CudaCalls, CastsAgreeBetweenAllTypes) {
  for (DType in : {Bool, U8, I32, I64, F16, BF16, F32, F64}) {
    for (DType out : {Bool, I32, I64, F16, BF16, F32, F64}) {
      EXPECT_TRUE(agrees_with_cpu(map(describe<formula::Copy>(), in, out, 43))) << "from " << in;
    }
  }
}

TEST_F(CudaCalls, MapWorksInPlaceWithConstantsOnLongArrays) {
  EXPECT_TRUE(agrees_with_cpu([](Workbench& bench) {
    const int64_t count = 70001;
    const Shape unit = 1;
    void* filled = bench.output(F16, count);
    void* x = bench.random(F16, count);
    bench.run(
        Map{describe<formula::Copy>().index, F32, filled, F16, {{.real = 0.75}, {}, {}}, {count, {&unit}}});
    bench.run(Map{describe<formula::MulAdd>().index,
                  F32,
                  x,
                  F16,
                  {{x, F16}, {.real = 3}, {filled, F16}},
                  {count, {&unit, &unit, nullptr, &unit}}});
  }));
}

TEST_F(CudaCalls, MapBroadcastsAndTransposesMixedTypes) {
  EXPECT_TRUE(agrees_with_cpu([](Workbench& bench) {
    const Shape shape{7, 33, 41};
    const Shape out = contiguous_strides(shape);
    const Shape transposed{1, 7, 7 * 33};
    const Shape broadcast{0, 1, 0};
    bench.run(Map{describe<formula::Sub>().index,
                  F32,
                  bench.output(F32, shape.numel()),
                  F32,
                  {{bench.random(BF16, shape.numel()), BF16}, {bench.random(I32, 33), I32}, {}},
                  {shape, {&out, &transposed, &broadcast, nullptr}}});
  }));
}

TEST_F(CudaCalls, ReductionsAgreeWhicheverAxisIsLong) {
  using enum Reduce::Op;
  const Shape shapes[] = {{1, 1, 1},    {301, 7, 1},  {5, 72, 1},    {3, 331, 1},
                          {2, 3, 1031}, {3, 1501, 5}, {1, 13001, 1}, {1, 331, 101}};
  for (const Shape& s : shapes) {
    for (DType dtype : {F32, F16, BF16, F64, I32}) {
      EXPECT_TRUE(agrees_with_cpu([&](Workbench& bench) {
        const void* in = bench.random(dtype, s.numel());
        for (Reduce::Op op : {Sum, SumOfSquares, Max, Min, ArgMax, ArgMin}) {
          const DType out = op == ArgMax || op == ArgMin ? I64 : compute_dtype(dtype);
          const double divisor = op == SumOfSquares && dtype != I32 ? 3 : 1;
          bench.run(Reduce{op, in, dtype, bench.output(out, s[0] * s[2]), out, s[0], s[1], s[2], divisor});
        }
      })) << s
          << " of " << dtype;
    }
  }
}

TEST_F(CudaCalls, LongRowsOfPacksAreReducedInParts) {
  EXPECT_TRUE(agrees_with_cpu([](Workbench& bench) {
    bench.run(
        Reduce{Reduce::Op::Sum, bench.random(F16, 2 * 100008), F16, bench.output(F32, 2), F32, 2, 100008, 1});
    for (DType dtype : {F32, BF16}) {
      for (Reduce::Op op : {Reduce::Op::ArgMax, Reduce::Op::ArgMin})
        bench.run(Reduce{op, bench.random(dtype, 100008), dtype, bench.output(I64, 1), I64, 1, 100008, 1});
    }
  }));
}

TEST_F(CudaCalls, SoftmaxAndItsGradientAgree) {
  for (const Shape& s : {Shape{1, 1}, Shape{531, 19}, Shape{7, 64}, Shape{131, 133}, Shape{2, 5000}}) {
    for (DType dtype : kFloatingDTypes) {
      EXPECT_TRUE(agrees_with_cpu([&](Workbench& bench) {
        for (bool log : {false, true}) {
          Softmax call{
              dtype, log, s[0], s[1], bench.random(dtype, s.numel()), bench.output(dtype, s.numel())};
          bench.run(call);
          call.y = bench.random(dtype, s.numel());  // so that the forward's rounding is not amplified
          bench.run(SoftmaxGrad{call, bench.random(dtype, s.numel()), bench.output(dtype, s.numel())});
        }
      })) << s;
    }
  }
}

Work normalization(DType dtype, const NormGeometry& g, bool affine) {
  return [=](Workbench& bench) {
    const DType wide = compute_dtype(dtype);
    const Normalize forward{.dtype = dtype,
                            .geometry = g,
                            .eps = 1e-3,
                            .x = bench.random(dtype, g.numel()),
                            .weight = affine ? bench.random(wide, g.channels) : nullptr,
                            .bias = affine ? bench.random(wide, g.channels) : nullptr,
                            .mean = bench.output(wide, g.sets()),
                            .variance = bench.output(wide, g.sets()),
                            .inverse_std = bench.output(wide, g.sets()),
                            .y = bench.output(dtype, g.numel())};
    bench.run(forward);
    const void* dy = bench.random(dtype, g.numel());
    const auto per_channel = [&] { return bench.output(wide, g.channels); };
    bench.run(NormalizeGrad{forward, dy, bench.output(dtype, g.numel()), nullptr, nullptr});
    bench.run(NormalizeSecondGrad{forward, dy, bench.random(dtype, g.numel()), bench.output(dtype, g.numel()),
                                  affine ? bench.output(dtype, g.numel()) : nullptr,
                                  affine ? per_channel() : nullptr});
    if (!affine) return;
    bench.run(NormalizeGrad{forward, dy, bench.output(dtype, g.numel()), per_channel(), per_channel()});
    bench.run(NormalizeGrad{forward, dy, nullptr, per_channel(), per_channel()});
  };
}

TEST_F(CudaCalls, LayerGroupAndBatchNormAgree) {
  const NormGeometry geometries[] = {{101, 13, 1, 1}, {3, 1096, 1, 1}, {3, 6, 40, 2},
                                     {2, 6, 35, 1},   {5, 12, 1, 3},   {201, 5, 1, 0},
                                     {70, 1, 1, 0},   {4, 3, 24, 0},   {3, 1, 4201, 0}};
  for (const NormGeometry& g : geometries) {
    for (DType dtype : kFloatingDTypes) {
      for (bool affine : {false, true}) {
        EXPECT_TRUE(agrees_with_cpu(normalization(dtype, g, affine)))
            << Shape{g.batch, g.channels, g.spatial} << " in " << g.groups << " groups";
      }
    }
  }
}

TEST_F(CudaCalls, IndexingAgrees) {
  EXPECT_TRUE(agrees_with_cpu([](Workbench& bench) {
    const int64_t rows = 301;
    const int64_t width = 37;
    const auto* indices = static_cast<const int64_t*>(bench.random(I64, rows));
    const IndexedDim dim{5, width, "test", runtime(bench.device()).fault()};
    const Shape by_row{1, 0};
    const Shape by_column{0, 1};
    void* picked = bench.output(F16, rows * width);
    bench.run(ForEach<Gather>{
        rows * width,
        {picked, bench.random(F16, 5 * width), indices, 2, dim, {{rows, width}, {&by_row, &by_column}}}});
    const Shape unit = 1;
    bench.run(ForEach<ScatterAdd>{2 * width,
                                  {bench.random(F32, 5 * width),
                                   picked,
                                   F16,
                                   indices,
                                   dim,
                                   rows,
                                   1,
                                   width,
                                   2,
                                   {width, {nullptr, &unit, &unit}}}});
    bench.run(ForEach<Iota>{9001, {static_cast<int64_t*>(bench.output(I64, 9001))}});
    bench.run(ForEach<Iota>{0, {}});
  }));
}

TEST_F(CudaCalls, PoolingAgrees) {
  EXPECT_TRUE(agrees_with_cpu([](Workbench& bench) {
    const SlidingWindow rows = window(17, 3, 2, 1);
    const SlidingWindow columns = window(12, 2, 2);
    const int64_t in = 8 * rows.input * columns.input;
    const int64_t out = 8 * rows.output * columns.output;
    for (const bool channels_last : {false, true}) {
      using enum Pool::Kind;
      void* chosen = bench.output(U8, out);
      for (const Pool::Kind kind : {Max, Select, Spread, Average, AverageGrad}) {
        const bool transposed = Pool::is_transposed(kind);
        bench.run(Pool{kind, F32, 1, 8, channels_last, rows, columns,
                       bench.random(F32, transposed ? out : in), bench.output(F32, transposed ? in : out),
                       chosen});
      }
    }
  }));
}

TEST_F(CudaCalls, RandomNumbersAreTheSameStream) {
  using enum RandomFill::Distribution;
  EXPECT_TRUE(agrees_with_cpu([](Workbench& bench) {
    RandomState* state = bench.table<RandomState>({{.seed = 7}});
    for (RandomFill::Distribution distribution : {Uniform, Normal, Integer}) {
      const RandomFill fill{distribution, state, bench.output(F32, 1001), F32, 1001, -5, 11};
      bench.run(ForEach<RandomFill>{ceil_div(1001, fill.per_item()), fill});
      bench.run(ForEach<RandomAdvance>{1, {state}});
    }
  }));
}

TEST_F(CudaCalls, AccumulationAgrees) {
  for (DType dtype : kFloatingDTypes) {
    EXPECT_TRUE(agrees_with_cpu([&](Workbench& bench) {
      const int64_t count = 9003;
      void* grad = bench.output(compute_dtype(dtype), count);
      bench.run(Accumulate{grad, bench.random(dtype, count), dtype, count, nullptr, nullptr, true});
      bench.run(Accumulate{grad, bench.random(dtype, count), dtype, count, bench.table<float>({8}),
                           bench.table<double>({3}), false});
    }));
  }
}

TEST_F(CudaCalls, ManyAccumulationsKeepTheirOrder) {
  EXPECT_TRUE(agrees_with_cpu([](Workbench& bench) {
    const int64_t counts[] = {3, 2049, 1024};
    void* grads[] = {bench.output(F32, 3), bench.output(F32, 2049), bench.output(F32, 1024)};
    std::vector<Accumulate> items;
    for (size_t i = 0; i < AccumulateMany::kMaxItems; ++i) {
      const DType dtype = kFloatingDTypes[i / 3 % 3];
      items.push_back({grads[i % 3], bench.random(dtype, counts[i % 3]), dtype, counts[i % 3],
                       bench.table<float>({8}), bench.table<double>({3}), i < 3 || i == 20});
    }
    bench.run(AccumulateMany{items});
  }));
}

// Tensors of several chunks, of less than a pack and with no weight at all, in both types.
std::vector<Slot> make_slots(Workbench& bench, int moments) {
  std::vector<Slot> slots;
  int64_t chunks = 0;
  for (int64_t count : {int64_t{3}, 2 * kChunk + 5, int64_t{130}, int64_t{1031}, int64_t{9}}) {
    const auto index = static_cast<int32_t>(slots.size());
    const DType dtype = index == 2 ? F64 : F32;
    const DType copy_dtype = index == 1 ? F16 : BF16;
    const auto zeros = [&] {
      void* data = bench.output(dtype, count);
      runtime(bench.device()).zero(data, count * element_size(dtype));
      return data;
    };
    slots.push_back({bench.random(dtype, count), bench.random(dtype, count), moments >= 1 ? zeros() : nullptr,
                     moments == 2 ? zeros() : nullptr,
                     index % 2 == 1 ? bench.random(copy_dtype, count) : nullptr,
                     index >= 3 ? bench.table<double>({index == 3 ? 4.0 : 0.0}) : nullptr, count, chunks,
                     index, 0, dtype, copy_dtype});
    chunks += ceil_div(count, kChunk);
  }
  return slots;
}

SlotTable make_table(Workbench& bench, const std::vector<Slot>& slots) {
  const int64_t chunks = slots.back().first_chunk + 1;
  return {bench.table(slots), std::ssize(slots), chunks, bench.table(std::vector<double>(chunks))};
}

Work two_steps(const Hyperparameters& settings, int moments, bool overflow) {
  return [=](Workbench& bench) {
    const std::vector<Slot> slots = make_slots(bench, moments);
    const float infinity = INFINITY;
    if (overflow)
      runtime(bench.device()).write(advance(slots[3].grad, F32, 1030), &infinity, sizeof infinity);
    const Participant optimizer{.table = make_table(bench, slots),
                                .groups = bench.table<Hyperparameters>({settings}),
                                .steps = bench.table(std::vector<int64_t>(slots.size())),
                                .coefficients = bench.table(std::vector<Coefficients<double>>(slots.size())),
                                .status = bench.table(std::vector<StepStatus>(1)),
                                .max_norm = 100};
    const ScaleUpdate scale{bench.table<float>({1024}), bench.table(std::vector<ScaleCounters>(1)), 2, 1};
    bench.watch(optimizer.steps, I64, std::ssize(slots));
    bench.watch(optimizer.status, I64, 5);
    bench.watch(scale.scale, F32, 1);
    for (int step = 0; step < 2; ++step) {
      bench.run(ChunkNorms{optimizer.table});
      bench.run(Settle{bench.table<Participant>({optimizer}), 1, bench.table<ScaleUpdate>({scale}), 1,
                       runtime(bench.device()).fault(), nullptr, static_cast<float*>(bench.output(F32, 1)),
                       static_cast<bool*>(bench.output(Bool, 1))});
      bench.run(ApplyUpdate{optimizer.table, optimizer.coefficients});
    }
  };
}

TEST_F(CudaCalls, OptimizerStepsAgree) {
  EXPECT_TRUE(agrees_with_cpu(two_steps({RuleKind::AdamW, 0.1, 0.1, {0.9, 0.99, 1e-8}}, 2, false)));
  EXPECT_TRUE(agrees_with_cpu(two_steps({RuleKind::Nesterov, 0.1, 0.1, {}, {0.9}}, 1, false)));
  EXPECT_TRUE(agrees_with_cpu(two_steps({RuleKind::Sgd, 0.1}, 0, false)));
}

TEST_F(CudaCalls, SkippedStepsAgree) {
  EXPECT_TRUE(agrees_with_cpu(two_steps({RuleKind::Adam, 0.1, 0, {0.9, 0.99, 1e-8}}, 2, true)));
}

TEST_F(CudaCalls, ClippingAgrees) {
  EXPECT_TRUE(agrees_with_cpu([](Workbench& bench) {
    const SlotTable filled = make_table(bench, make_slots(bench, 0));
    for (const SlotTable& table : {filled, SlotTable{}}) {
      for (double max_norm : {1e6, 50.0}) {
        bench.run(ChunkNorms{table});
        bench.run(
            Clip{table, max_norm, bench.output(F64, 1), F64, static_cast<double*>(bench.output(F64, 1))});
      }
    }
  }));
}

TEST_F(CudaCalls, CopyingPiecesAgrees) {
  for (const DType dtype : {F32, F64}) {
    EXPECT_TRUE(agrees_with_cpu([=](Workbench& bench) {
      std::vector<CopiedPiece> pieces;
      int64_t chunks = 0;
      // The last is read from an odd address.
      for (const int64_t count : {int64_t{3}, kChunk + 5, int64_t{130}, int64_t{1031}}) {
        const auto index = std::ssize(pieces);
        const DType half = index == 1 ? F16 : BF16;
        pieces.push_back(
            {bench.output(dtype, count), advance(bench.random(dtype, count + 1), dtype, index / 3),
             index > 0 ? bench.output(half, count) : nullptr, count, chunks, half == BF16 ? 1 : 0});
        chunks += ceil_div(count, kChunk);
      }
      bench.run(CopyPieces{bench.table(pieces), std::ssize(pieces), chunks, dtype});
      bench.run(CopyPieces{});
    }));
  }
}

TEST_F(CudaCalls, ProductsAgreeForEveryTransposition) {
  for (DType dtype : kFloatingDTypes) {
    for (int flags = 0; flags < 4; ++flags) {
      const Gemm call{.dtype = dtype,
                      .batch = 1 + flags % 3,
                      .m = 5,
                      .n = 24,
                      .k = 3,
                      .a = {.transposed = (flags & 1) != 0},
                      .b = {.transposed = (flags & 2) != 0}};
      EXPECT_TRUE(agrees_with_cpu(product(call)));
      EXPECT_TRUE(agrees_with_cpu(product(call, true, 3)));
    }
  }
}

TEST_F(CudaCalls, ProductsAccumulate) {
  for (DType dtype : {F32, F64}) {
    EXPECT_TRUE(agrees_with_cpu(product({.dtype = dtype, .m = 33, .n = 1, .k = 65, .accumulate = true})));
  }
  for (DType dtype : {F16, BF16})
    EXPECT_TRUE(agrees_with_cpu(
        product({.dtype = dtype, .m = 33, .n = 5, .k = 601, .accumulate = true, .wide_out = true})));
}

TEST_F(CudaCalls, ConvolutionsAgreeWithGroupsStridesAndDilation) {
  for (DType dtype : kFloatingDTypes) {
    EXPECT_TRUE(
        agrees_with_cpu(convolutions(dtype, {3, 4, 6, 2, window(9, 3, 2, 1), window(8, 2, 1, 2, 3)})));
    EXPECT_TRUE(agrees_with_cpu(convolutions(dtype, {1, 1, 1, 1, window(1, 1), window(5, 5)})));
  }
}

}  // namespace
}  // namespace lockstep::kernels::test
