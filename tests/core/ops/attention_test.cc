#include <lockstep/core/ops/attention_blocks.h>

#include "support/reference.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

Tensor attention(In query, In key, In value, const AttentionOptions& options = {}) {
  return scaled_dot_product_attention(query, key, value, options);
}

/// The definition in plain ops.
Tensor plain_attention(In query, Tensor key, Tensor value, const AttentionOptions& options) {
  if (options.enable_gqa) {
    const Tensor shared = floor(counting(query.size(1)) / (query.size(1) / key.size(1))).to(I64);
    key = key.index_select(1, shared);
    value = value.index_select(1, shared);
  }
  Tensor scores =
      matmul(query, key.transpose(-1, -2)) * options.scale.value_or(1 / std::sqrt(query.size(-1)));
  if (options.bias.defined()) scores = scores + options.bias;
  if (In mask = options.attn_mask; mask.defined())
    scores = mask.dtype() == Bool ? where(mask, scores, -kInf) : scores + mask;
  const int64_t diagonal = options.causal_lower_right ? key.size(-2) - query.size(-2) : 0;
  if (options.is_causal || options.causal_lower_right)
    scores = where(counting(key.size(-2)) <= counting({query.size(-2), 1}) + diagonal, scores, -kInf);
  const Tensor attends = (scores != -kInf).any(-1, true);
  const Tensor weights = where(attends, softmax(where(attends, scores, 0), -1), 0);
  return matmul(dropout(weights, options.dropout_p), value);
}

/// The value and every gradient, from the same random numbers.
Verdict agrees_with_plain_ops(In query, In key, In value, AttentionOptions options, DType dtype = F64) {
  Tensors inputs{query, key, value};
  for (Tensor* term : {&options.bias, &options.attn_mask}) {
    if (term->defined() && term->dtype() != Bool) inputs.push_back(*term = term->detach());
  }
  for (In input : inputs) input.requires_grad_();
  manual_seed(3);
  const Tensor expected = plain_attention(query, key, value, options);
  manual_seed(3);
  const Tensor actual = attention(query.to(dtype), key.to(dtype), value.to(dtype), options);
  // Scores, weights and results are each rounded.
  const double limit = 3 * tolerance(dtype);
  if (Verdict verdict = within(limit, actual, expected); !verdict) return verdict;
  const Tensor seed = sample(expected.shape(), dtype);
  const Tensors wanted = grad(expected, inputs, {.grad_output = seed.to(F64)});
  const Tensors got = grad(actual, inputs, {.grad_output = seed});
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (Verdict verdict = within(limit, got[i], wanted[i]); !verdict) return verdict << ", in gradient " << i;
  }
  return testing::AssertionSuccess();
}

/// [batch, heads, length, width], laid out as a projection leaves it.
Tensor heads(int64_t batch, int64_t count, int64_t length, int64_t width) {
  return sample({batch, length, count, width}).transpose(1, 2).detach();
}

Tensor mostly_true(const Shape& shape) { return sample(shape) > -0.5; }

TEST(Attention, MatchesPyTorch) {
  for (const DType dtype : {F32, F64}) {
    const StateDict given = reference("attention", dtype);
    const auto input = [&](const char* name) { return given.at(name).requires_grad_(); };
    const Tensor y =
        attention(input("query"), input("key"), input("value"),
                  {.attn_mask = (given.at("padding") == 0).view({2, 1, 1, 3}), .bias = input("bias")});
    EXPECT_TRUE(matches(y, given.at("y"), reference_tolerance(dtype)));
    y.backward({.gradient = given.at("seed")});
    for (const auto& [name, slope] : section(given, "grad."))
      EXPECT_TRUE(matches(given.at(name).grad(), slope, reference_tolerance(dtype))) << name;
  }
}

TEST(Attention, EveryCombinationOfOptionsAgreesWithPlainOps) {
  for (In mask : {Tensor(), mostly_true({2, 1, 1, 5}), sample({4, 5})}) {
    for (int flags = 0; flags < 16; ++flags) {
      const AttentionOptions options{
          .attn_mask = mask,
          .dropout_p = (flags & 1) != 0 ? 0.25 : 0,
          .is_causal = (flags & 2) != 0,
          .scale = (flags & 4) != 0 ? std::optional(1.0) : std::nullopt,
          .bias = (flags & 8) != 0 ? sample({4, 5, 3}).permute({2, 0, 1}) : Tensor()};
      EXPECT_TRUE(agrees_with_plain_ops(heads(2, 3, 4, 2), heads(2, 3, 5, 2), heads(2, 3, 5, 3), options))
          << flags;
    }
  }
}

TEST(Attention, ShortAndLongRowsWorkInEveryPrecision) {
  for (const Shape& sizes : {Shape{19, 16}, Shape{11, 13}, Shape{2, 1048}, Shape{3, 701}}) {
    const int64_t queries = sizes[0];
    const int64_t keys = sizes[1];
    for (const DType dtype : kFloatingTypes) {
      const AttentionOptions options{.attn_mask = mostly_true({keys}),
                                     .dropout_p = 0.1,
                                     .is_causal = queries > 10,
                                     .bias = sample({2, queries, keys})};
      EXPECT_TRUE(agrees_with_plain_ops(heads(1, 2, queries, 4), heads(1, 2, keys, 4), heads(1, 2, keys, 3),
                                        options, dtype))
          << sizes << " in " << dtype;
    }
  }
}

TEST(Attention, LeadingDimensionsAndMasksBroadcast) {
  EXPECT_TRUE(agrees_with_plain_ops(sample({3, 2}), sample({4, 2}), sample({4, 5}), {.bias = sample({4})}));
  EXPECT_TRUE(agrees_with_plain_ops(heads(2, 3, 4, 2), sample({2, 1, 5, 2}), sample({5, 3}),
                                    {.attn_mask = mostly_true({4, 1})}));
  EXPECT_TRUE(agrees_with_plain_ops(sample({2, 1, 3, 1, 2}), sample({2, 1, 4, 2}), sample({3, 4, 2}),
                                    {.attn_mask = misaligned(sample({2, 1, 1, 1, 4}))}));
}

TEST(Attention, HasFirstAndSecondDerivatives) {
  const Tensor mask = vec({1, 0, 1, 1, 0, 0, 0, 0}, Bool).view({2, 1, 1, 4});
  for (const double p : {0.0, 0.25}) {
    const auto op = [&](In query, In key, In bias) {
      manual_seed(1);
      return attention(query, key, key, {.attn_mask = mask, .dropout_p = p, .is_causal = true, .bias = bias});
    };
    EXPECT_TRUE(behaves({op, sample({2, 2, 5, 3}), sample({2, 2, 4, 3}), sample({2, 5, 4})})) << p;
  }
  const auto split = [](In q, In k, In v) {
    return attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2));
  };
  EXPECT_TRUE(behaves({split, sample({2, 3, 2, 2}), sample({2, 4, 2, 2}), sample({2, 4, 2, 3})}));
}

TEST(Attention, ARowWithEveryKeyMaskedGivesZerosAndFiniteGradients) {
  for (In mask : {vec({0, 0, 1, 1}, Bool), vec({-kInf, -kInf, 0, 0})}) {
    for (const DType dtype : kFloatingTypes) {
      const Tensors inputs{leaf({1, 1}, dtype), leaf({2, 2}, dtype), leaf({1, 3}, dtype),
                           leaf({0, 0, 0, 0}, dtype)};
      const Tensor y = attention(inputs[0].view({2, 1}), inputs[1].view({2, 1}), inputs[2].view({2, 1}),
                                 {.attn_mask = mask.view({2, 2}), .bias = inputs[3].view({2, 2})});
      EXPECT_TRUE(equals(y, {0, 2}));
      for (const bool create_graph : {true, false}) {
        EXPECT_TRUE(equals(cat(grad(y.sum(), inputs, {.create_graph = create_graph})),
                           {0, 0, -0.5, 0.5, 0.5, 0.5, 0, 0, -0.5, 0.5}));
      }
    }
  }
}

TEST(Attention, ANonFiniteScoreIsNotMistakenForAMask) {
  const Tensor keys = vec({1, 1}).view({2, 1});
  EXPECT_TRUE(near(attention(vec({kNan, kInf, 1e30}).view({3, 1}), keys, keys), {kNan, kNan, 1}));
  const Tensor spoilt = vec({1, kNan}).view({2, 1});
  EXPECT_TRUE(near(attention(keys, spoilt, keys, {.attn_mask = vec({1, 0}, Bool)}), {1, 1}));
}

TEST(Attention, EmptyDimensionsWork) {
  for (const Shape& s : {Shape{0, 2, 3, 4}, Shape{2, 0, 3, 4}, Shape{2, 2, 0, 4}, Shape{2, 2, 3, 0}}) {
    const Tensors inputs{heads(s[0], s[1], s[2], 2).requires_grad_(),
                         heads(s[0], s[1], s[3], 2).requires_grad_(), sample({s[2], s[3]}).requires_grad_()};
    const Tensor y =
        attention(inputs[0], inputs[1], inputs[1], {.dropout_p = 0.5, .is_causal = true, .bias = inputs[2]});
    EXPECT_TRUE(identical(y, zeros({s[0], s[1], s[2], 2}, on_device(F64)))) << s;
    const Tensors slopes = grad(y.sum(), inputs);
    for (size_t i = 0; i < inputs.size(); ++i) EXPECT_TRUE(identical(slopes[i], zeros_like(inputs[i]))) << s;
  }
}

TEST(Attention, AutocastNarrowsTheProductsButNotTheBias) {
  const Tensor x = vec({0, 1}).view({2, 1});
  const Tensor bias = leaf({100000, 100001});
  const amp::Autocast autocast(F16);
  const Tensor y = attention(zeros({1, 1}, on_device()), x, x, {.bias = bias});
  EXPECT_EQ(y.dtype(), F16);
  const double second = 1 / (1 + std::exp(-1));
  EXPECT_TRUE(near(y, {second}));
  EXPECT_TRUE(near(grad(y.sum(), bias), {-second * (1 - second), second * (1 - second)}, tolerance(F16)));
}

TEST(Attention, SplitHeadsAreNotCopiedOnTheCpu) {
  const Tensor x = sample({2, 8, 2, 64}, F32).to(Device::cpu()).requires_grad_();
  const Tensor split = x.transpose(1, 2);
  const int64_t before = memory_stats().live_bytes;
  const Tensor y = attention(split, split, split);
  const int64_t statistics = 2 * 2 * 8 * 2;
  EXPECT_EQ(memory_stats().live_bytes - before, 4 * (y.numel() + statistics));
  EXPECT_TRUE(y.transpose(1, 2).is_contiguous());
}

TEST(Attention, ScoresAreNeitherRoundedTo16BitsNorOverflowThem) {
  for (const int64_t queries : {1, 8}) {
    const auto first_output = [&](DType dtype, double query, const Values& keys) {
      return attention(full({queries, 64}, query, on_device(dtype)),
                       vec(keys, dtype).view({2, 1}).expand({2, 64}), vec({1, 3}, dtype).view({2, 1}))[0];
    };
    EXPECT_TRUE(equals(first_output(F16, 33, {33, 33}), {2}));
    EXPECT_TRUE(equals(first_output(F16, 33, {-33, -33}), {2}));
    // The scaled scores are 512 and 516.
    EXPECT_TRUE(near(first_output(BF16, 0.5, {128, 129}), {3 - 2 / (1 + std::exp(4))}));
    EXPECT_TRUE(near(first_output(BF16, 0.25, {255, 256}), {3 - 2 / (1 + std::exp(2))}));
  }
}

TEST(Attention, ARowThatIsWhollyUnderALargeMaskHasTheGradientOfEqualWeights) {
  const Tensor value = ones({4, 1}, on_device()).requires_grad_();
  const Tensor x = zeros({4, 1}, on_device());
  const Tensor y = attention(x, x, value, {.attn_mask = full({4}, -1e9, on_device())});
  EXPECT_TRUE(near(grad(y.sum(), value), {1, 1, 1, 1}));
}

TEST(Attention, GroupedHeadsAndAMaskAlignedToTheEndAgreeWithPlainOps) {
  for (const int64_t queries : {1, 5, 9}) {
    for (const int64_t kv_heads : {1, 2, 4}) {
      const AttentionOptions options{
          .dropout_p = 0.2, .bias = sample({4, 1, 7}), .enable_gqa = true, .causal_lower_right = true};
      EXPECT_TRUE(agrees_with_plain_ops(heads(2, 4, queries, 2), heads(2, kv_heads, 7, 2),
                                        heads(2, kv_heads, 7, 3), options))
          << queries << " queries, " << kv_heads << " heads of keys";
    }
  }
  const auto op = [](In q, In k, In v) {
    return attention(q, k, v, {.enable_gqa = true, .causal_lower_right = true});
  };
  EXPECT_TRUE(behaves({op, sample({1, 4, 4, 2}), sample({1, 2, 5, 2}), sample({1, 2, 5, 3})}));
  EXPECT_TRUE(throws([&] { op(heads(1, 4, 1, 2), heads(1, 3, 1, 2), heads(1, 3, 1, 2)); }, {"must divide"}));
  EXPECT_TRUE(
      throws([&] { attention(heads(1, 4, 1, 2), heads(1, 2, 1, 2), heads(1, 2, 1, 2)); }, {"enable_gqa"}));
}

TEST(Attention, SequencesOfSeveralBlocksAgreeWithPlainOps) {
  EXPECT_TRUE(agrees_with_plain_ops(
      heads(1, 2, 260, 2), heads(1, 1, 24, 2), heads(1, 1, 24, 3),
      {.dropout_p = 0.1, .bias = sample({2, 260, 24}), .enable_gqa = true, .causal_lower_right = true}, F32));
  EXPECT_TRUE(agrees_with_plain_ops(heads(2, 1, 258, 2), heads(2, 1, 17, 2), heads(2, 1, 17, 2),
                                    {.attn_mask = sample({17}), .is_causal = true}, BF16));
}

TEST(Attention, ManyTilesAgreeWithPlainOpsOnAnyNumberOfThreads) {
  if (device().is_cuda()) GTEST_SKIP() << "the tiles are the CPU's";
  const int threads = get_num_threads();
  for (const int count : {1, 3}) {
    set_num_threads(count);
    EXPECT_TRUE(agrees_with_plain_ops(heads(1, 2, 400, 3), heads(1, 1, 650, 3), heads(1, 1, 650, 70),
                                      {.attn_mask = mostly_true({650}),
                                       .dropout_p = 0.1,
                                       .bias = sample({400, 650}),
                                       .enable_gqa = true,
                                       .causal_lower_right = true}));
    EXPECT_TRUE(agrees_with_plain_ops(heads(2, 1, 330, 68), heads(2, 1, 350, 68), heads(2, 1, 350, 2),
                                      {.is_causal = true}, F32));
  }
  set_num_threads(threads);
}

TEST(Attention, BlocksOfSomeHeadsGiveWhatTheFusedKernelDoes) {
  if (device().is_cuda()) GTEST_SKIP() << "so many scores would take the emulator minutes";
  // A block has room for two of the three heads.
  constexpr int64_t kKeys = 30'000;
  const Tensors inputs{
      sample({1, 3, 257, 1}, F32).requires_grad_(), sample({1, 3, kKeys, 1}, F32).requires_grad_(),
      sample({1, 3, kKeys, 1}, F32).requires_grad_(), sample({1, 1, 1, kKeys}, F32).requires_grad_()};
  const Tensor fused = attention(inputs[0], inputs[1], inputs[2], {.bias = inputs[3]});
  const Tensor seed = sample(fused.shape(), F32);
  const Tensors expected = grad(fused, inputs, {.grad_output = seed});
  const detail::AttentionProblem problem{{.op = "test"}, inputs[0], inputs[1], inputs[2], {inputs[3]}};
  EXPECT_TRUE(within(1e-4, detail::attend_in_blocks(problem), fused));
  const auto got = detail::attention_gradients_in_blocks(problem, seed, {true, true, true, {true, false}});
  const Tensors actual{got.q, got.k, got.v, got.addends[0]};
  for (size_t i = 0; i < actual.size(); ++i) EXPECT_TRUE(within(1e-4, actual[i], expected[i])) << i;
}

TEST(Attention, TenTimesTheTokensTakeAtMostTenTimesTheMemory) {
  if (device().is_cuda()) GTEST_SKIP() << "the dry runs count it for a GPU";
  const auto peak = [](int64_t tokens, bool in_blocks) {
    const int64_t before = memory_stats().live_bytes;
    reset_peak_memory_stats();
    const Tensor x = zeros({1, 1, tokens, 8}).requires_grad_();
    const detail::AttentionProblem problem{{.op = "test", .causal = true}, x, x, x};
    if (in_blocks) {
      detail::attention_gradients_in_blocks(problem, detail::attend_in_blocks(problem), {true, true, true});
    } else {
      attention(x, x, x, {.is_causal = true}).sum().backward();
    }
    return memory_stats().peak_bytes - before;
  };
  for (const bool in_blocks : {false, true})
    EXPECT_LE(peak(2560, in_blocks), 10.5 * peak(256, in_blocks)) << in_blocks;
}

TEST(Attention, PackedProjectionsGetTheirGradientInOnePiece) {
  const std::vector<std::function<Tensors(In)>> layouts{
      [](In x) { return x.view({2, 6, 6, 4}).transpose(1, 2).chunk(3, 1); },
      [](In x) { return x.view({2, 6, 3, 2, 4}).permute({2, 0, 3, 1, 4}).unbind(0); },
      [](In x) { return x.view({2, 6, 2, 12}).transpose(1, 2).chunk(3, -1); }};
  for (const auto& cut : layouts) {
    const Tensor x = sample({2, 6, 24}).requires_grad_();
    const Tensors parts = cut(x);
    const Tensor y = attention(parts[0], parts[1], parts[2]);
    const Tensor seed = sample(y.shape());
    const Tensor expected = grad(plain_attention(parts[0], parts[1], parts[2], {}), x, {.grad_output = seed});
    const Profiler profiler;
    EXPECT_TRUE(matches(grad(y, x, {.grad_output = seed}), expected));
    // In f64 a GPU works in blocks, on copies.
    for (const OpProfile& op : device().is_cpu() ? profiler.ops() : std::vector<OpProfile>())
      EXPECT_TRUE(op.name != "split backward" && op.name != "unbind backward") << op.name;
  }
}

TEST(Attention, AMaskMayBeRefilledBeforeTheBackward) {
  const Tensor x = sample({2, 2, 5, 4}).requires_grad_();
  for (In mask : {mostly_true({5, 5}), sample({2, 1, 5, 5})}) {
    const AttentionOptions options{.attn_mask = mask, .bias = sample({5, 5})};
    const Tensor expected = grad(plain_attention(x, x, x, options).sum(), x);
    const Tensor loss = attention(x, x, x, options).sum();
    mask.zero_();
    options.bias[0].add_(counting(5));
    EXPECT_TRUE(matches(grad(loss, x), expected)) << mask.dtype();
  }
}

TEST(Attention, TheGradientOfPermutedHeadsCanBeViewed) {
  const Tensor packed = sample({2, 6, 6, 4}).transpose(1, 2).detach().requires_grad_();
  const Tensors parts = packed.chunk(3, 1);
  EXPECT_TRUE(grad(attention(parts[0], parts[1], parts[2]).sum(), packed).is_contiguous());
}

TEST(Attention, MismatchedArgumentsAreRefused) {
  const Tensor q = sample({2, 3, 4});
  const Tensor k = sample({2, 5, 4});
  const char* op = "^scaled_dot_product_attention";
  EXPECT_TRUE(throws([&] { attention(q, sample({2, 5, 3}), k); }, {op, "[2, 3, 4]", "[2, 5, 3]"}));
  EXPECT_TRUE(throws([&] { attention(q, k, q); }, {op, "[..., S, Ev]"}));
  EXPECT_TRUE(throws([&] { attention(sample({4}), k, k); }, {op, "[4]"}));
  EXPECT_TRUE(throws([&] { attention(sample({3, 3, 4}), k, k); }, {op, "broadcast"}));
  EXPECT_TRUE(throws([&] { attention(q, k.to(F32), k); }, {op, "f32"}));
  EXPECT_TRUE(throws([&] { attention(q.to(I64), k.to(I64), k.to(I64)); }, {op, "i64"}));
  EXPECT_TRUE(
      throws([&] { attention(q, k, k, {.attn_mask = mostly_true({2, 5})}); }, {op, "[2, 5]", "[2, 3, 5]"}));
  EXPECT_TRUE(throws([&] { attention(q, k, k, {.attn_mask = integers({5}, 0, 2)}); }, {op, "i64"}));
  EXPECT_TRUE(throws([&] { attention(q, k, k, {.bias = mostly_true({5})}); }, {op, "bool"}));
  EXPECT_TRUE(throws([&] { attention(q, k, k, {.bias = sample({2, 2, 3, 5})}); }, {op, "[2, 2, 3, 5]"}));
  EXPECT_TRUE(throws([&] { attention(q, k, k, {.dropout_p = 2}); }, {op, "dropout_p"}));
  EXPECT_TRUE(throws([&] { attention(q, k, k, {.scale = kNan}); }, {op, "scale"}));
}

}  // namespace
}  // namespace lockstep::test
