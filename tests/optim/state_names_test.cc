// An optimizer's state finds its parameters by name, and its moments stay finite.

#include "support/support.h"

namespace lockstep::test {
namespace {

struct BodyAndHead : nn::Module {
  Tensor& body = parameter("body", vec({0}));
  Tensor& head = parameter("head", vec({0}));

  optim::ParamGroup slow() const { return {.params = {body}, .lr = 0.01}; }
  optim::ParamGroup fast() const { return {.params = {head}, .lr = 1}; }

  void step(optim::Optimizer& optimizer) const {
    optimizer.zero_grad();
    (body - 10 * head).backward();
    optimizer.step();
  }
};

StateDict without_names(StateDict state) {
  std::erase_if(state, [](const auto& entry) {
    return entry.first.ends_with(".name") || entry.first.ends_with(".group");
  });
  return state;
}

TEST(OptimizerState, FollowsTheNamesIntoGroupsInAnotherOrder) {
  const BodyAndHead net;
  optim::SGD first(std::vector{net.slow(), net.fast()}, {.momentum = 0.9});
  net.step(first);
  optim::SGD second(std::vector{net.fast(), net.slow()}, {.momentum = 0.9});
  EXPECT_EQ(stderr_of([&] { second.load_state_dict(first.state_dict()); }), "");
  net.step(second);
  EXPECT_TRUE(near(cat({net.body, net.head}), {-0.01 * (1 + 1.9), 10 + 19}));

  optim::SGD merged(net.parameters(), {.momentum = 0.9});
  EXPECT_TRUE(throws([&] { merged.load_state_dict(first.state_dict()); }, {"different learning rates"}));
}

TEST(OptimizerState, WithoutNamesIsMatchedByPositionAndSaysWhichRatesItReplaces) {
  const BodyAndHead net;
  optim::SGD first(std::vector{net.slow(), net.fast()}, {.momentum = 0.9});
  net.step(first);
  optim::SGD second(std::vector{net.slow(), net.fast()}, {.momentum = 0.9});
  second.set_lr(0.5, 1);
  EXPECT_EQ(stderr_of([&] { second.load_state_dict(without_names(first.state_dict())); }),
            "lockstep: load_state_dict overrode the optimizer's settings: the lr 0.5 of group 1 becomes 1\n");
  EXPECT_TRUE(identical(second.state_dict(), first.state_dict()));
}

TEST(OptimizerState, RefusesParametersThatItCannotTellApart) {
  const BodyAndHead a;
  const BodyAndHead b;
  const StateDict state = optim::Adam({a.body, b.body}).state_dict();
  EXPECT_NO_THROW(optim::Adam({a.body, b.body}).load_state_dict(state));
  EXPECT_TRUE(throws([&] { optim::Adam({b.body, a.body}).load_state_dict(state); }, {"several", "body"}));
  const StateDict three = optim::Adam({a.body, a.head, leaf({0})}).state_dict();
  EXPECT_TRUE(
      throws([&] { optim::Adam({a.head, a.body, b.body}).load_state_dict(three); }, {"saved as body"}));
}

TEST(OptimizerState, OfARenamedModelLoadsWithALine) {
  const StateDict state = optim::Adam(BodyAndHead().parameters()).state_dict();
  nn::ModuleList<BodyAndHead> wrapper;
  wrapper.append({});
  EXPECT_NE(stderr_of([&] {
              optim::Adam(wrapper.parameters()).load_state_dict(state);
            }).find("0.head, but was saved as head"),
            std::string::npos);
}

/// The state of SGD with momentum, whose i-th parameter has the momentum i + 1.
StateDict numbered_momenta(const Tensors& parameters) {
  optim::SGD optimizer(parameters, {.momentum = 0.9});
  for (size_t i = 0; i < parameters.size(); ++i)
    parameters[i].set_grad(full_like(parameters[i], 1.0 + static_cast<double>(i)));
  optimizer.step();
  return optimizer.state_dict();
}

Values momenta_after_loading(const Tensors& parameters, const StateDict& state) {
  optim::SGD optimizer(parameters, {.momentum = 0.9});
  optimizer.load_state_dict(state);
  Values momenta;
  for (size_t i = 0; i < parameters.size(); ++i)
    momenta.push_back(optimizer.state_dict().at(std::to_string(i) + ".momentum_buffer").mean().item());
  return momenta;
}

TEST(OptimizerState, UsesShapesAndTheEndsOfNamesWhereNamesAloneDoNotDecide) {
  const nn::Linear small(1, 2, {.bias = false});
  const nn::Linear large(2, 3, {.bias = false});
  EXPECT_EQ(
      momenta_after_loading({large.weight, small.weight}, numbered_momenta({small.weight, large.weight})),
      Values({2, 1}));

  const BodyAndHead net;
  nn::ModuleList<BodyAndHead> wrapper;
  const BodyAndHead& wrapped = wrapper.append({});
  const StateDict state = numbered_momenta(net.parameters());
  EXPECT_EQ(momenta_after_loading({wrapped.head, wrapped.body}, state), Values({2, 1}));
  EXPECT_TRUE(throws([&] { momenta_after_loading({net.head, wrapped.head}, state); }, {"saved as head"}));

  const nn::Sequential before(nn::Linear(1, 2, {.bias = false}), nn::Linear(2, 3, {.bias = false}));
  const nn::Sequential shifted(nn::Flatten(), nn::Linear(1, 2, {.bias = false}),
                               nn::Linear(2, 3, {.bias = false}));
  EXPECT_EQ(momenta_after_loading(shifted.parameters(), numbered_momenta(before.parameters())),
            Values({1, 2}));
}

TEST(OptimizerState, AnInfiniteSecondMomentLoadsAsTheLargestFiniteOne) {
  const Tensor w = leaf({1});
  optim::Adam optimizer({w});
  w.set_grad(vec({1}));
  optimizer.step();
  const StateDict state = optimizer.state_dict();
  state.at("0.exp_avg_sq").fill_(kInf);
  optimizer.load_state_dict(state);
  EXPECT_TRUE(equals(optimizer.state_dict().at("0.exp_avg_sq"), {std::numeric_limits<float>::max()}));
}

TEST(OptimizerState, ACountMustBeWhole) {
  optim::Adam optimizer({leaf({0})});
  StateDict state = optimizer.state_dict();
  state["0.step"] = tensor(0.5);
  EXPECT_TRUE(throws([&] { optimizer.load_state_dict(state); }, {"0.step", "0.5"}));
}

TEST(Adam, AGradientWhoseSquareOverflowsIsStillOneStepOfTheRate) {
  for (const auto& [dtype, huge] : {std::pair{F32, 1e21}, {F32, 1e35}, {F64, 1e200}}) {
    const Tensor w = leaf({1, 1}, dtype);
    optim::Adam optimizer({w}, {.lr = 0.1});
    const auto step = [&, &dtype = dtype](double gradient) {
      w.set_grad(vec({gradient, 1}, dtype));
      optimizer.step();
    };
    step(huge);
    EXPECT_TRUE(near(w, {0.9, 0.9}, 1e-6));
    // The outlier's moments now give 0.09 / 0.19 over sqrt(0.000999 / 0.001999).
    step(1);
    EXPECT_TRUE(near(w, {0.9 - 0.1 * (0.09 / 0.19) / std::sqrt(0.000999 / 0.001999), 0.8}, 1e-6));
    EXPECT_TRUE(isfinite(optimizer.state_dict().at("0.exp_avg_sq")).all().item<bool>());
  }
}

TEST(Plateau, ACutThatTheOptimizerRefusesChangesNothing) {
  optim::Adafactor optimizer({leaf({0})});
  optim::ReduceLROnPlateau plateau(optimizer, {.patience = 0, .cooldown = 3});
  plateau.step(1);
  const StateDict before = plateau.state_dict();
  EXPECT_TRUE(throws([&] { plateau.step(2); }, {"relative_step"}));
  EXPECT_TRUE(identical(plateau.state_dict(), before));
}

}  // namespace
}  // namespace lockstep::test
