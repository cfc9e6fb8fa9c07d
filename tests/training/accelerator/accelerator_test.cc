// The accelerator in one process.
#include "training/accelerator/accelerator_test.h"

#include <csignal>

namespace lockstep::test {
namespace {

using Lines = std::vector<std::string>;

TEST(Accelerator, WeighsMicroBatchesByTheirItems) {
  Descent run({.accumulation_steps = 2});
  run.accelerator.backward(run.model({4}), {.weight = 1});
  EXPECT_FALSE(run.accelerator.sync_gradients());
  run.accelerator.backward(run.model({0}), {.weight = vec({3})});
  ASSERT_TRUE(run.accelerator.sync_gradients());
  EXPECT_TRUE(equals(run.model.w.grad(), {1}));
  run.accelerator.step(run.optimizer);
  EXPECT_EQ(run.w(), -1);
  EXPECT_FALSE(run.model.w.grad().defined());
  EXPECT_FALSE(run.accelerator.sync_gradients());
}

TEST(Accelerator, FiveBatchesWithAccumulationFourAreTwoFullSizedSteps) {
  Descent run({.accumulation_steps = 4});
  data::DataLoader loader = numbers(5);
  data::DataLoader evaluation = numbers(2);
  run.accelerator.prepare("loader", loader);
  run.accelerator.prepare("evaluation", evaluation);
  std::vector<int64_t> stepped_at;
  for (const data::Batch& batch : loader) {
    EXPECT_EQ(batch[0].device(), device());
    for (const data::Batch& other : evaluation)
      EXPECT_FALSE(run.accelerator.sync_gradients()) << other.size();
    run.accelerator.backward(run.model({1}));
    if (!run.accelerator.sync_gradients()) continue;
    run.accelerator.step(run.optimizer);
    stepped_at.push_back(batch.indices[0]);
    EXPECT_EQ(run.w(), -run.accelerator.steps());
  }
  EXPECT_EQ(stepped_at, (std::vector<int64_t>{3, 4}));
}

TEST(Accelerator, TakesNoStepIfEveryLabelIsIgnored) {
  Accelerator accelerator(here({.precision = F16}));
  Weights model({1, 2});
  optim::AdamW optimizer(model.parameters(), {.lr = 0.1});
  accelerator.prepare("model", model);
  accelerator.prepare("optimizer", optimizer);
  const Tensor labels = vec({-100}, I64);
  const Tensor loss = cross_entropy(model.w.unsqueeze(0), labels);
  accelerator.backward(loss, {.weight = (labels != -100).sum()});
  EXPECT_FALSE(accelerator.step(optimizer).skipped.item<bool>());
  EXPECT_EQ(loss.item(), 0);
  EXPECT_TRUE(equals(model.w, {1, 2}));
  EXPECT_EQ(optimizer.applied_steps(), 0);
  EXPECT_EQ(accelerator.loss_scale().item(), 65536);
}

struct Pair : Descent {
  explicit Pair(const AcceleratorOptions& options = {}) : Descent(options) {
    accelerator.prepare("other", other);
    accelerator.prepare("other_optimizer", other_optimizer);
  }
  Weights other;
  optim::SGD other_optimizer{other.parameters(), {.lr = 1}};
};

TEST(Accelerator, AGeneratorsBackwardDoesNotLeakIntoTheCriticsStep) {
  Pair gan;
  gan.accelerator.backward(gan.model({1}) + gan.other({100}));
  gan.accelerator.step(gan.optimizer);
  gan.accelerator.backward(gan.other({2}));
  gan.accelerator.step(gan.other_optimizer);
  EXPECT_EQ(gan.w(), -1);
  EXPECT_EQ(gan.other.w.item(), -2);
}

TEST(Accelerator, SaysWhenAnotherStepDiscardedTheGradients) {
  Pair run;
  run.accelerator.backward(run.model({1}) + run.other({1}));
  run.accelerator.step(run.optimizer);
  EXPECT_TRUE(throws([&] { run.accelerator.step(run.other_optimizer); },
                     {"^step", "'other_optimizer'", "discarded by the step of 'optimizer'", "one call"}));
  EXPECT_TRUE(throws([&] { run.accelerator.clip_grad_norm_(run.other.parameters(), 1); }, {"discarded"}));
  EXPECT_TRUE(throws([&] { run.accelerator.step(run.optimizer); }, {"no backward"}));
}

TEST(Accelerator, OptimizersOfOneStepSkipTogether) {
  Pair run({.precision = F16});
  run.accelerator.backward(run.model({1}) + run.other({kInf}));
  EXPECT_TRUE(run.accelerator.step(run.optimizer, run.other_optimizer).skipped.item<bool>());
  EXPECT_EQ(run.w(), 0);
  EXPECT_EQ(run.accelerator.loss_scale().item(), 32768);
  EXPECT_EQ(run.accelerator.steps(), 1);
}

TEST(Accelerator, AllParametersShareTheWindowsWeight) {
  Pair run({.accumulation_steps = 3});
  const optim::SGD made_later(run.model.parameters());
  run.accelerator.backward(tensor(5.0), {.weight = 2});
  run.accelerator.backward(run.model({8}));
  run.accelerator.backward(run.other({4}));
  run.accelerator.step(run.optimizer, run.other_optimizer);
  EXPECT_EQ(run.w(), -2);
  EXPECT_EQ(run.other.w.item(), -1);
}

TEST(Accelerator, RefusesAWindowWithoutAnyGradientUnlessItWeighsNothing) {
  Descent run;
  run.accelerator.backward(run.model({1}).detach());
  EXPECT_TRUE(throws([&] { run.accelerator.step(run.optimizer); }, {"^step", "NoGrad"}));
  run.accelerator.zero_grad();
  run.accelerator.backward(tensor(0.0), {.weight = 0});
  run.accelerator.step(run.optimizer);
  EXPECT_EQ(run.optimizer.applied_steps(), 0);
}

TEST(Accelerator, RefusesMisuseOfTheWindowAndLosesNothing) {
  Descent run({.accumulation_steps = 2});
  Accelerator& accelerator = run.accelerator;
  accelerator.backward(run.model({1}));
  EXPECT_TRUE(
      throws([&] { accelerator.step(run.optimizer); }, {"^step", "only 1 of its 2", "sync_gradients"}));
  EXPECT_TRUE(throws([&] { accelerator.clip_grad_norm_(run.model.parameters(), 1); }, {"only 1 of its 2"}));
  EXPECT_TRUE(throws([&] { accelerator.backward(run.model({9}), {.weight = -1}); }, {"weight"}));
  Weights late;
  EXPECT_TRUE(throws([&] { accelerator.prepare("late", late); }, {"^prepare", "mid-window"}));
  accelerator.backward(run.model({3}));
  EXPECT_TRUE(throws([&] { accelerator.backward(run.model({9})); }, {"^backward", "is full", "their sum"}));
  optim::SGD stranger(run.model.parameters());
  EXPECT_TRUE(throws([&] { accelerator.step(stranger); }, {"^step", "not prepared"}));
  EXPECT_TRUE(throws([&] { accelerator.step(run.optimizer, run.optimizer); }, {"listed twice"}));
  accelerator.step(run.optimizer);
  EXPECT_EQ(run.w(), -2);
}

TEST(Accelerator, NoticesAnOptimizersZeroGradInMidWindow) {
  Descent run({.accumulation_steps = 2});
  run.optimizer.zero_grad();
  run.accelerator.backward(run.model({1}));
  run.optimizer.zero_grad();
  EXPECT_TRUE(
      throws([&] { run.accelerator.backward(run.model({1})); }, {"^backward", "cleared in mid-window"}));
}

TEST(Accelerator, ABackwardThatFailedHalfWayHasToBeDropped) {
  Descent run;
  const Tensor failing = custom_op(
      "failing", {run.model.w}, [](const Tensors& in) { return in[0].sum(); },
      [](const BackwardContext&) -> Tensors { throw Error("no gradient today"); });
  EXPECT_TRUE(throws([&] { run.accelerator.backward(failing + run.model({7})); }, {"no gradient today"}));
  EXPECT_TRUE(throws([&] { run.step(1); }, {"failed part of the way", "zero_grad"}));
  run.accelerator.zero_grad();
  run.step(1);
  EXPECT_EQ(run.w(), -1);
}

TEST(Accelerator, ARefusedBackwardThatReachesNoParameterDoesNotCount) {
  Descent run({.accumulation_steps = 2});
  EXPECT_TRUE(throws([&] { run.accelerator.backward(leaf({1, 2}) * 2); }, {"^backward", "one element"}));
  run.accelerator.backward(leaf({1, 2}).sum(), {.weight = 3});
  run.accelerator.backward(run.model({8}));
  run.accelerator.step(run.optimizer);
  EXPECT_EQ(run.w(), -2);
}

TEST(Accelerator, GradIsTrueAndDifferentiableInFp16) {
  Accelerator accelerator(here({.precision = F16, .scaler = {.init_scale = 256}}));
  Weights critic({3, 4});
  accelerator.prepare("critic", critic);
  const auto autocast = accelerator.autocast();
  const Tensor x = leaf({1, 1});
  const Tensor score = matmul(x.unsqueeze(0), critic.w.unsqueeze(1));
  EXPECT_EQ(score.dtype(), F16);
  const Tensor slope = accelerator.grad(score.sum(), x, {.create_graph = true});
  accelerator.backward(10 * square(slope.norm() - 1));
  EXPECT_TRUE(near(critic.w.grad(), {48, 64}, tolerance(F16)));
  EXPECT_TRUE(near(accelerator.clip_grad_norm_(critic.parameters(), 1), {80}, tolerance(F16)));
}

TEST(Accelerator, RefusesBadOptionsAndNames) {
  EXPECT_TRUE(throws([] { Accelerator(here({.precision = F64})); }, {"^Accelerator", "f64"}));
  EXPECT_TRUE(throws([] { Accelerator(here({.accumulation_steps = 0})); }, {"accumulation_steps"}));
  Descent run;
  int64_t value = 0;
  for (const std::string name : {"", "../up", "a/b", "/root", ".", "_rank-0", "a b"})
    EXPECT_TRUE(throws([&] { run.accelerator.prepare(name, value); }, {"^prepare", "cannot name a file"}))
        << name;
  EXPECT_TRUE(throws([&] { run.accelerator.prepare("Model", value); }, {"'model' is taken"}));
  EXPECT_TRUE(throws([&] { run.accelerator.prepare("again", run.model); }, {"already prepared as 'model'"}));
  EXPECT_TRUE(throws([&] { run.accelerator.should_stop(); }, {"catch_signals"}));
}

TEST(Accelerator, GivesOptimizersTheirOwnTotalsBackWhenItEnds) {
  Weights a;
  Weights b;
  optim::SGD of_a(a.parameters());
  optim::SGD of_b(b.parameters());
  {
    Accelerator accelerator(here());
    accelerator.prepare("a", a);
    accelerator.prepare("b", b);
    accelerator.backward(a({9}) + b({9}));
  }
  a({1}).backward({.weight = 1});
  b({1}).backward({.weight = 1});
  EXPECT_TRUE(equals(a.w.grad(), {1}));
}

Values draws_of(uint64_t seed, int count) {
  const GeneratorGuard guard{Generator(seed)};
  Values draws(count);
  for (double& draw : draws) draw = rand({}).item();
  return draws;
}

TEST(Accelerator, TwoAtOnceKeepTheirOwnPrecisionAndRandomNumbers) {
  manual_seed(7);
  std::optional<Accelerator> first(std::in_place, here({.precision = F16, .seed = 1}));
  std::optional<Accelerator> second(std::in_place, here({.precision = BF16, .seed = 2}));
  const auto draw = [](const Accelerator& accelerator, DType precision) {
    const auto autocast = accelerator.autocast();
    EXPECT_EQ(matmul(counting({1, 1}), counting({1, 1})).dtype(), precision);
    return rand({}).item();
  };
  for (int i = 0; i < 2; ++i) {
    EXPECT_EQ(draw(*second, BF16), draws_of(2, 2)[i]);
    EXPECT_EQ(draw(*first, F16), draws_of(1, 2)[i]);
  }
  {
    const GeneratorGuard own{Generator(3)};
    EXPECT_EQ(draw(*first, F16), draws_of(3, 1)[0]);
  }
  first.reset();  // before the one that was made after it
  EXPECT_EQ(draw(*second, BF16), draws_of(2, 3)[2]);
  second.reset();
  EXPECT_EQ(rand({}).item(), draws_of(7, 1)[0]);
}

TEST(Accelerator, WithoutASeedItCarriesOnTheThreadsGenerator) {
  manual_seed(7);
  rand({});
  {
    const Accelerator accelerator(here());
    EXPECT_EQ(rand({}).item(), draws_of(7, 2)[1]);
  }
  EXPECT_EQ(rand({}).item(), draws_of(7, 3)[2]);
}

TEST(Accelerator, SeedsALoaderThatHasNoSeed) {
  Accelerator accelerator(here({.seed = 5}));
  data::DataLoader unseeded = numbers(20, {.batch_size = 20, .shuffle = true});
  accelerator.prepare("loader", unseeded);
  EXPECT_EQ(unseeded.next().indices,
            numbers(20, {.batch_size = 20, .shuffle = true, .seed = 5}).next().indices);
}

TEST(Accelerator, LogsTheValuesOfTheMomentInOrder) {
  Descent run;
  Notebook notebook;
  run.accelerator.prepare("notebook", notebook);
  const Tensor value = vec({0.5}, BF16);
  run.accelerator.log({{"a", value}, {"b", 2}});
  value.fill_(9);
  run.step(1);
  run.accelerator.log_image("picture", transposed(counting({2, 3})));
  run.accelerator.log_text("note", "hello", 40);
  run.accelerator.log_config({{"lr", 0.1}});
  EXPECT_TRUE(throws([&] { run.accelerator.log({{"many", vec({1, 2})}}); }, {"^log", "'many'", "[2]"}));
  EXPECT_TRUE(throws([&] { run.accelerator.log({{"a", 1}}, -1); }, {"negative"}));
  EXPECT_TRUE(throws([&] { run.accelerator.log_image("flat", vec({1})); }, {"^log_image", "[1]"}));
  run.accelerator.end_training();
  EXPECT_EQ(notebook.lines, (Lines{"0 a=0.5", "0 b=2", "1 picture=15", "40 note=hello", "0 config=1"}));
}

TEST(Accelerator, EndTrainingRaisesTheErrorsOfTheLastSteps) {
  Accelerator accelerator(here());
  Weights model;
  optim::SGD optimizer(model.parameters(), {.max_consecutive_skips = 1});
  accelerator.prepare("model", model);
  accelerator.prepare("optimizer", optimizer);
  accelerator.backward(model({kNan}));
  const auto finish = [&] {
    accelerator.step(optimizer);
    accelerator.end_training();
  };
  EXPECT_TRUE(throws(finish, {"the gradient of w was not finite"}));
}

TEST(Accelerator, CatchesSignalsUntilTheLastOneEnds) {
  static volatile std::sig_atomic_t seen_outside;
  seen_outside = 0;
  const auto previous = std::signal(SIGTERM, [](int) { seen_outside = 1; });
  std::optional<Accelerator> first(std::in_place, here({.catch_signals = true}));
  std::optional<Accelerator> second(std::in_place, here({.catch_signals = true}));
  first.reset();
  EXPECT_FALSE(second->should_stop());
  std::raise(SIGTERM);
  std::raise(SIGTERM);
  EXPECT_TRUE(second->should_stop());
  EXPECT_EQ(seen_outside, 0);
  second.reset();
  std::raise(SIGTERM);
  EXPECT_EQ(seen_outside, 1);
  EXPECT_FALSE(Accelerator(here({.catch_signals = true})).should_stop());
  std::signal(SIGTERM, previous);
}

}  // namespace
}  // namespace lockstep::test
