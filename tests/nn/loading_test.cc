// `Module::load_state_dict` drops, mixes up and overwrites no value without a word.

#include "support/support.h"

namespace lockstep::test {
namespace {

using Keys = std::vector<std::string>;

TEST(Loading, ALoadThatIsNotStrictReturnsWhatItLeftOutAndSaysIfThatIsAll) {
  nn::Linear model(1, 1);
  model.to(device());
  nn::IncompatibleKeys keys;
  const auto load = [&](const StateDict& state) {
    return stderr_of([&] { keys = model.load_state_dict(state, {.strict = false}); });
  };
  EXPECT_EQ(
      load({{"module.weight", ones({1, 1})}, {"module.bias", ones({1})}}),
      "lockstep: load_state_dict loaded nothing: no name matches. The module has 'bias', and the state has "
      "'module.bias'\n");
  EXPECT_EQ(keys.missing_keys, (Keys{"bias", "weight"}));
  EXPECT_EQ(keys.unexpected_keys, (Keys{"module.bias", "module.weight"}));
  EXPECT_EQ(load({{"bias", full({1}, 7.0)}, {"extra", ones({1})}}), "");
  EXPECT_EQ(keys.missing_keys, Keys{"weight"});
  EXPECT_EQ(keys.unexpected_keys, Keys{"extra"});
  EXPECT_TRUE(equals(model.bias, {7}));
}

TEST(Loading, TiedWeightsRefuseTwoDifferentValues) {
  struct Tied : nn::Module {
    Tensor& input = parameter("input", vec({0, 0}));
    Tensor& output = parameter("output", input);
  } model;
  EXPECT_TRUE(throws([&] { model.load_state_dict({{"input", vec({1, 2})}, {"output", vec({1, 3})}}); },
                     {"input and output are tied"}));
  EXPECT_TRUE(equals(model.input, {0, 0}));
  model.load_state_dict({{"input", vec({1, kNan})}, {"output", tensor({1.0, kNan})}});
  EXPECT_TRUE(equals(model.output, {1, kNan}));
}

TEST(Loading, AValueThatTheDtypeCannotHoldIsRefused) {
  nn::BatchNorm1d model(1);
  model.to(device());
  model.to(F16);
  const auto with = [&](const std::string& key, In value) {
    StateDict state = snapshot(model);
    state[key] = value;
    model.load_state_dict(state);
  };
  EXPECT_TRUE(throws([&] { with("running_var", vec({1e5})); }, {"running_var", "100000", "f16"}));
  EXPECT_TRUE(throws([&] { with("num_batches_tracked", tensor(2.5)); }, {"num_batches_tracked", "2.5"}));
  with("num_batches_tracked", tensor(2.0));
  with("running_var", vec({kInf}));
  EXPECT_TRUE(equals(model.num_batches_tracked, {2}));
}

}  // namespace
}  // namespace lockstep::test
