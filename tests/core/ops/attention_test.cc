#include "support/reference.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

Tensor attention(In query, In key, In value, const AttentionOptions& options = {}) {
  return scaled_dot_product_attention(query, key, value, options);
}

/// The definition in plain ops.
Tensor plain_attention(In query, In key, In value, const AttentionOptions& options) {
  Tensor scores =
      matmul(query, key.transpose(-1, -2)) * options.scale.value_or(1 / std::sqrt(query.size(-1)));
  if (options.bias.defined()) scores = scores + options.bias;
  if (In mask = options.attn_mask; mask.defined())
    scores = mask.dtype() == Bool ? where(mask, scores, -kInf) : scores + mask;
  if (options.is_causal)
    scores = where(counting(key.size(-2)) <= counting({query.size(-2), 1}), scores, -kInf);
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
  const int64_t weights = 2 * 2 * 8 * 8;
  EXPECT_EQ(memory_stats().live_bytes - before, 4 * (y.numel() + weights));
  EXPECT_TRUE(y.transpose(1, 2).is_contiguous());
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
