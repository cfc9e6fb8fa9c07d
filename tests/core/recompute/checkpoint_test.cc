// Activation checkpointing. The expected gradients are those of the same ops without it.
#include "support/ranks.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

using Function = std::function<Tensor(In)>;
/// Calls a function, through a checkpoint or not.
using Apply = std::function<Tensor(const Function&, In)>;

Tensor directly(const Function& function, In x) { return function(x); }
Tensor checkpointed(const Function& function, In x) { return checkpoint(function, x); }

Tensor parameter(const Shape& shape, DType dtype = F32) { return sample(shape, dtype).requires_grad_(); }
/// Also compares what the thread's generator draws next.
void expect_same_bits(const std::function<Tensors(const Apply&)>& program) {
  const auto run = [&](const Apply& apply) {
    restart_samples();
    const GeneratorGuard guard{Generator(7)};
    Tensors results = program(apply);
    results.push_back(rand({4}, on_device()));
    return results;
  };
  const Tensors expected = run(directly);
  const Tensors actual = run(checkpointed);
  for (size_t i = 0; i < expected.size(); ++i)
    EXPECT_TRUE(identical(actual[i], expected[i])) << "result " << i;
}

nn::Sequential block() {
  nn::Sequential layers(nn::Linear(6, 6), nn::BatchNorm1d(6), nn::Tanh(), nn::Dropout(0.5), nn::Linear(6, 6));
  layers.to(device());
  return layers;
}

TEST(Checkpoint, GivesTheSameGradientsDropoutAndRunningStatistics) {
  for (const DType precision : {F32, BF16}) {
    expect_same_bits([&](const Apply& apply) {
      nn::Sequential layers = block();
      optim::SGD optimizer(layers.parameters(), {.lr = 0.1});
      const Tensor x = parameter({5, 6});
      for (int step = 0; step < 2; ++step) {
        Tensor y = x;
        {
          const amp::Autocast autocast(precision);
          for (int i = 0; i < 2; ++i) y = dropout(apply(std::ref(layers), y), 0.2);
        }
        optimizer.zero_grad();
        square(y).sum().backward();
        optimizer.step();
      }
      Tensors results{x.grad()};
      for (const auto& [name, value] : layers.state_dict()) results.push_back(value);
      return results;
    });
  }
}

TEST(Checkpoint, ReachesCapturedParametersWhenNoInputRequiresAGradient) {
  const Tensor w = leaf({3});
  checkpoint([&](In x) { return square(w * x); }, vec({2})).backward();
  EXPECT_TRUE(equals(w.grad(), {24}));
}

TEST(Checkpoint, TakesModulesAndOtherValuesAndReturnsAnything) {
  nn::Linear layer(1, 1, {.bias = false});
  layer.to(device());
  const Tensor x = leaf({2});
  const auto [cube, unused, label] = checkpoint(
      [](nn::Linear& module, In input, double power, In none) {
        return std::tuple(pow(input, power), tanh(module(input)), none.defined() ? "some" : "none");
      },
      layer, x, 3.0, Tensor());
  (cube + checkpoint(layer, x * 1)).backward();
  EXPECT_STREQ(label, "none");
  EXPECT_TRUE(near(x.grad(), {12 + layer.weight.item()}));
  EXPECT_TRUE(near(layer.weight.grad(), {2}));
}

TEST(Checkpoint, SeveralOutputsCanBeDifferentiatedApart) {
  const Tensor x = leaf({2});
  const auto [a, b] = checkpoint([](In input) { return std::pair(square(input * 2), square(input * 3)); }, x);
  a.backward();
  EXPECT_TRUE(equals(x.grad(), {16}));
  b.backward();
  EXPECT_TRUE(equals(x.grad(), {16 + 36}));
  EXPECT_TRUE(throws([&] { a.backward(); }, {"retain_graph"}));
}

TEST(Checkpoint, RecomputesOncePerPassThatNeedsIt) {
  const Tensor x = leaf({0.5});
  const Tensor w = leaf({2});
  std::vector<bool> calls;
  const auto function = [&](In input) {
    calls.push_back(is_recomputing());
    return exp(tanh(input));
  };
  const Tensor loss = checkpoint(function, x) * w;
  loss.backward({.retain_graph = true, .inputs = {w}});
  EXPECT_EQ(calls, std::vector{false});
  EXPECT_FALSE(x.grad().defined());
  const Tensor slope = grad(loss, x, {.retain_graph = true});
  loss.backward();
  EXPECT_EQ(calls, (std::vector{false, true, true}));
  EXPECT_FALSE(is_recomputing());
  EXPECT_TRUE(identical(x.grad(), slope));
  EXPECT_TRUE(near(slope, {2 * std::exp(std::tanh(0.5)) / std::pow(std::cosh(0.5), 2)}));
}

TEST(Checkpoint, CanBeDifferentiatedTwice) {
  expect_same_bits([](const Apply& apply) {
    const Tensor w = parameter({4, 4});
    const Tensor x = parameter({3, 4});
    const Function layer = [&](In h) {
      return softmax(dropout(layer_norm(linear(h, w), {4}), 0.25), -1) * h;
    };
    const Tensor y = apply(layer, apply(layer, x)).sum();
    (square(grad(y, x, {.create_graph = true})).sum() + y).backward();
    return Tensors{x.grad(), w.grad()};
  });
}

TEST(Checkpoint, ReplaysAttentionWithDropoutBetweenAnEmbeddingAndALoss) {
  expect_same_bits([](const Apply& apply) {
    const Tensor table = parameter({7, 4});
    const Tensor bias = parameter({3, 3});
    const Function model = [&](In tokens) {
      const Tensor x = embedding(tokens, table);
      const Tensor y = scaled_dot_product_attention(x, x, x, {.dropout_p = 0.3, .bias = bias});
      return cross_entropy(linear(y, table).flatten(0, 1), tokens.flatten());
    };
    const Tensor loss = apply(model, integers({2, 3}, 0, 7));
    const Tensor slope = grad(loss, table, {.create_graph = true});
    (loss + square(slope).sum()).backward();
    return Tensors{slope, table.grad(), bias.grad()};
  });
}

TEST(Checkpoint, AllowsGradWithinTheFunction) {
  expect_same_bits([](const Apply& apply) {
    const Tensor w = parameter({4, 4});
    const Function critic = [&](In h) { return dropout(tanh(linear(h, w)), 0.25); };
    const Function penalty = [&](In batch) {
      const Tensor x = batch.detach().requires_grad_();
      return square(grad(apply(critic, x).sum(), x, {.create_graph = true})).sum();
    };
    apply(penalty, sample({3, 4}, F32)).backward();
    return Tensors{w.grad()};
  });
}

TEST(Checkpoint, NestsAndReplaysAGeneratorOfTheFunctionsOwn) {
  expect_same_bits([](const Apply& apply) {
    const Tensor w = parameter({4});
    const Tensor x = parameter({3, 4});
    const Generator own(3);
    const Generator same = default_generator();
    const auto drop_with = [](const Generator& generator, In h) {
      const GeneratorGuard guard(generator);
      return dropout(h, 0.2);
    };
    const Function inner = [&](In h) {
      return sin(drop_with(same, drop_with(own, dropout(h, 0.2))) * w + h);
    };
    const Function middle = [&](In h) { return apply(inner, tanh(apply(inner, h))); };
    const Function outer = [&](In h) { return apply(middle, inner(apply(middle, h))); };
    const Tensor loss = apply(outer, x).sum();
    const Tensor slope = grad(loss, x, {.create_graph = true});
    (loss + square(slope).sum()).backward();
    return Tensors{slope, x.grad(), w.grad(), own.state_dict().at("draws")};
  });
}

TEST(Checkpoint, AFunctionMayKeepWhatItMadeTheFirstTime) {
  const Tensor x = leaf({2});
  Tensor cached;
  const auto function = [&](In input) {
    if (!cached.defined()) cached = vec({1}) + 2;
    return square(input * cached);
  };
  checkpoint(function, x).backward();
  EXPECT_TRUE(equals(x.grad(), {36}));
}

TEST(Checkpoint, UnderNoGradItOnlyCalls) {
  const NoGrad no_grad;
  const Tensor y = checkpoint([](In x) { return square(x); }, leaf({3}));
  EXPECT_FALSE(y.requires_grad());
  EXPECT_TRUE(equals(y, {9}));
}

constexpr int64_t kElements = 1024;
constexpr int64_t kBytes = kElements * 4;

/// Saves its eight results.
Tensor deep(In x) {
  Tensor y = x;
  for (int i = 0; i < 8; ++i) y = tanh(y);
  return y;
}

TEST(Checkpoint, KeepsOneTensorPerCallAndRecomputesOneCallAtATime) {
  const Tensor x = parameter({kElements});
  x.sum().backward();
  const auto measure = [&](const Apply& apply, bool retain_graph) {
    const int64_t before = live_bytes();
    reset_peak_memory_stats(device());
    Tensor y = x;
    for (int i = 0; i < 6; ++i) y = apply(deep, y);
    const int64_t kept = live_bytes() - before;
    y.sum().backward({.retain_graph = retain_graph});
    const MemoryStats after = memory_stats(device());
    return std::array{kept / kBytes, (after.peak_bytes - before) / kBytes,
                      (after.live_bytes - before) / kBytes};
  };
  const auto [kept, peak, left] = measure(directly, false);
  EXPECT_EQ(kept, 48);
  EXPECT_GE(peak, 48);
  EXPECT_EQ(left, 1);
  for (const bool retain_graph : {false, true}) {
    const auto [kept_now, peak_now, left_now] = measure(checkpointed, retain_graph);
    EXPECT_EQ(kept_now, 6);
    EXPECT_LE(peak_now, 6 + 8 + 2);  // and two gradients
    EXPECT_EQ(left_now, retain_graph ? 6 : 1);
  }
}

TEST(Checkpoint, AnOuterOneDropsTheInputsOfInnerOnes) {
  const Tensor x = parameter({kElements});
  const int64_t before = live_bytes();
  {
    const Tensor y =
        checkpoint([](In h) { return checkpoint(deep, checkpoint(deep, checkpoint(deep, h))); }, x);
    EXPECT_EQ(live_bytes() - before, kBytes);
  }
  EXPECT_EQ(live_bytes(), before);
}

TEST(Checkpoint, ALongChainDoesNotOverflowTheStack) {
  if (!device().is_cpu()) GTEST_SKIP() << "the graph is the same on every device";
  Tensor y = leaf({1});
  for (int i = 0; i < 20000; ++i) y = checkpoint([](In h) { return h * h; }, y);
  EXPECT_TRUE(equals(y, {1}));
}

TEST(Checkpoint, RefusesAnInputOrACapturedTensorThatChangedBeforeItWritesAGradient) {
  for (size_t changed = 0; changed < 4; ++changed) {
    // No op saves any of these.
    const Tensors read{vec({1}), leaf({2}), vec({3}), vec({4})};
    const Tensor w = leaf({5});
    const Tensor loss =
        checkpoint([&](In x) { return tanh(x + read[1] + read[2] * 2 + (read[3] > 0)); }, read[0]) * w;
    read[changed].detach().add_(1);
    EXPECT_TRUE(throws([&] { loss.backward(); }, {"^checkpoint", "changed in place"})) << changed;
    EXPECT_FALSE(w.grad().defined());
  }
}

TEST(Checkpoint, RefusesABackwardAfterTheStepAndNamesTheParameter) {
  nn::Sequential layers(nn::Linear(2, 2), nn::Tanh());
  layers.to(device());
  const Tensor bias = layers.parameters()[1];
  const Tensor loss = checkpoint(layers, sample({1, 2}, F32)).sum();
  bias.set_grad(ones_like(bias));
  optim::SGD({bias}).step();
  EXPECT_TRUE(throws([&] { loss.backward(); }, {"0.bias", "changed in place"}));
}

TEST(Checkpoint, RefusesARecomputationThatDiffers) {
  const Tensor x = leaf({1, 2});
  const Tensor other = vec({3, 4});
  const auto refuses = [&](const Function& first, const Function& second, const std::string& part) {
    const Tensor y = checkpoint([&](In input) { return (is_recomputing() ? second : first)(input); }, x);
    return throws([&] { y.sum().backward(); }, {"^checkpoint", "differs", part});
  };
  const Function once = [](In h) { return tanh(h * 2); };
  const Function twice = [&](In h) { return tanh(once(h)); };
  EXPECT_TRUE(refuses(once, [](In h) { return exp(h * 2); }, "op 1 is exp of shape [2], but was tanh"));
  EXPECT_TRUE(refuses(once, [](In h) { return tanh(h * 3); }, "op 0, mul, has other operands"));
  EXPECT_TRUE(refuses(once, [&](In h) { return tanh(h * other); }, "reads a tensor of shape [2]"));
  EXPECT_TRUE(refuses(once, twice, "goes on with tanh"));
  EXPECT_TRUE(refuses(twice, once, "ends"));
  EXPECT_TRUE(refuses(once, [&](In h) { return checkpoint(once, h); }, "checkpoints within"));
  EXPECT_FALSE(is_recomputing());
  EXPECT_FALSE(x.grad().defined());
}

TEST(Checkpoint, RefusesAChangeOfTrainMode) {
  nn::Sequential layers = block();
  const Tensor loss = checkpoint(layers, sample({5, 6}, F32)).sum();
  layers.eval();
  EXPECT_TRUE(throws([&] { loss.backward(); }, {"^checkpoint", "train mode"}));
}

TEST(Checkpoint, RefusesACapturedVariableThatWasReassigned) {
  const Tensor x = leaf({1, 2});
  for (const Tensor& start : {x, Tensor()}) {
    Tensor h = start.defined() ? start : x * 2;
    h = checkpoint([&] { return tanh(h); });
    EXPECT_TRUE(throws([&] { h.sum().backward(); }, {"^checkpoint", "as an input"}));
  }
}

TEST(Checkpoint, RefusesSideEffectsThatWouldHappenTwice) {
  const Tensor x = leaf({1});
  const Tensor count = vec({0});
  const auto counting = [&](In input, bool guarded) {
    if (!guarded || !is_recomputing()) count.add_(1);
    return tanh(input);
  };
  checkpoint(counting, x, true).backward();
  EXPECT_TRUE(throws([&] { checkpoint(counting, x, false).backward(); }, {"add_", "is_recomputing()"}));
  EXPECT_TRUE(equals(count, {2}));
  const auto differentiating = [](In input) {
    square(input).backward();
    return input;
  };
  EXPECT_TRUE(throws([&] { checkpoint(differentiating, x); }, {"^backward", "grad()"}));
}

TEST(Checkpoint, GivesTheSameWeightsOnTwoRanksWithAdafactor) {
  on_ranks(2, [](const dist::ProcessGroup& group) {
    expect_same_bits([&](const Apply& apply) {
      nn::Sequential layers = block();
      const dist::DataParallel parallel(layers, group, {.bucket_cap_mb = 1e-4});
      optim::Adafactor optimizer(layers.parameters());
      const Tensor x = sample({2, 5, 6}, F32)[group.rank()];
      for (int step = 0; step < 2; ++step) {
        optimizer.zero_grad();
        square(apply(std::ref(layers), apply(std::ref(layers), x))).mean().backward({.sync = true});
        optimizer.step();
      }
      Tensors weights;
      for (In weight : layers.parameters()) weights.push_back(weight.detach().flatten());
      const Tensor own = cat(weights);
      const Tensor first = own.clone();
      group.broadcast(first, 0);
      EXPECT_TRUE(identical(own, first));
      EXPECT_EQ(optimizer.applied_steps(), 2);
      return Tensors{own};
    });
  });
}

}  // namespace
}  // namespace lockstep::test
