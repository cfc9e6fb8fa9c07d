#include "support/support.h"

namespace lockstep::test {
namespace {

using Names = std::vector<std::string>;

struct Encoder : nn::Module {
  nn::Linear& fc = child("fc", nn::Linear(3, 4));
  nn::BatchNorm1d& norm = child("norm", nn::BatchNorm1d(4));
  nn::Dropout& drop = child("drop", nn::Dropout(0.5));
  Tensor operator()(In x) const { return drop(norm(fc(x))); }
};

struct Net : nn::Module {
  Encoder& encoder = child("encoder", Encoder());
  nn::Linear& head = child("head", nn::Linear(4, 1, {.bias = false}));
  Tensor operator()(In x) const { return head(encoder(x)); }
};

struct Tied : nn::Module {
  nn::Linear& a = child("a", nn::Linear(1, 1, {.bias = false}));
  nn::Linear& b = child("b", nn::Linear(1, 1, {.bias = false}));
  Tied() { b.weight = a.weight; }
};

static_assert(std::is_move_constructible_v<Net> && !std::is_copy_constructible_v<Net>);
static_assert(!std::is_copy_assignable_v<nn::Module> && !std::is_move_assignable_v<nn::Module>);

Net net_on_device() {
  Net net;
  net.to(device());
  return net;
}

Names names(const Tensors& parameters) {
  Names result;
  for (In parameter : parameters) result.push_back(parameter.name());
  return result;
}

void train_one_step(const Net& net, optim::Optimizer& optimizer) {
  optimizer.zero_grad();
  square(net(sample({8, 3}, F32))).mean().backward();
  optimizer.step();
}

TEST(Module, ListsParametersByPathInOrderOfDeclaration) {
  const Net net;
  EXPECT_EQ(names(net.parameters()), Names({"encoder.fc.weight", "encoder.fc.bias", "encoder.norm.weight",
                                            "encoder.norm.bias", "head.weight"}));
  EXPECT_FALSE(net.head.bias.defined());
  EXPECT_TRUE(net.head.weight.requires_grad());
  EXPECT_FALSE(net.encoder.norm.running_mean.requires_grad());
}

TEST(Module, RefusesANameTwice) {
  struct Clash : nn::Module {
    Tensor& first = parameter("twice", ones({1}));
    Tensor& second = buffer("twice", ones({1}));
  };
  EXPECT_TRUE(throws([] { const Clash clash; }, {"twice"}));
}

TEST(Module, SurvivesAMove) {
  auto original = std::make_unique<nn::Sequential>(nn::Linear(3, 2), nn::Tanh());
  const Tensor x = ones({1, 3});
  const Tensor expected = (*original)(x);
  nn::Sequential moved = std::move(*original);
  original.reset();
  EXPECT_TRUE(identical(moved(x), expected));
  moved.append(nn::Linear(2, 1, {.bias = false}));
  EXPECT_EQ(names(moved.parameters()), Names({"0.weight", "0.bias", "2.weight"}));
}

TEST(Module, ModesReachEveryChild) {
  Net net;
  EXPECT_TRUE(net.encoder.drop.is_training());
  net.eval();
  EXPECT_FALSE(net.encoder.drop.is_training());
  net.train();
  EXPECT_TRUE(net.encoder.drop.is_training());
}

TEST(Module, ZeroGradLeavesNoGradient) {
  Net net = net_on_device();
  net(sample({4, 3}, F32)).sum().backward();
  EXPECT_TRUE(net.head.weight.grad().defined());
  net.zero_grad();
  for (In parameter : net.parameters()) EXPECT_FALSE(parameter.grad().defined());
}

TEST(Module, ToKeepsHandlesAndMovesGradientsAndBuffers) {
  Net net;
  const Tensors handles = net.parameters();
  handles.back().set_grad(full({1, 4}, 2.0));
  net.to(device());
  net.to(F64);
  EXPECT_TRUE(handles.back().is_same(net.head.weight));
  EXPECT_TRUE(identical(handles.back().grad(), full({1, 4}, 2, on_device(F64))));
  EXPECT_EQ(handles.back().grad().device(), device());
  for (const auto& [name, value] : net.state_dict()) {
    EXPECT_EQ(value.device(), device()) << name;
    EXPECT_EQ(value.dtype(), name.ends_with("num_batches_tracked") ? I64 : F64) << name;
  }
}

TEST(Module, AnOptimizerAndItsMomentumFollowAMove) {
  nn::Linear layer(1, 1, {.bias = false});
  nn::init::constant_(layer.weight, 0);
  optim::SGD optimizer(layer.parameters(), {.lr = 1, .momentum = 0.5});
  layer.weight.sum().backward();
  optimizer.step();
  layer.to(device());
  optimizer.step();
  EXPECT_TRUE(equals(layer.weight, {-2.5}));
  layer.to(F64);
  optimizer.step();
  EXPECT_TRUE(equals(layer.weight, {-4.25}));
  EXPECT_EQ(optimizer.applied_steps(), 3);
}

TEST(StateDict, HoldsBuffersTooAndSharesTheirData) {
  const Net net = net_on_device();
  const StateDict state = net.state_dict();
  EXPECT_EQ(state.size(), 8U);
  EXPECT_TRUE(state.contains("encoder.norm.running_var"));
  EXPECT_FALSE(state.at("head.weight").requires_grad());
  state.at("head.weight").fill_(7);
  EXPECT_TRUE(equals(net.head.weight, {7, 7, 7, 7}));
}

TEST(StateDict, LoadingCopiesFromAnyDevice) {
  const Net source;
  Net net = net_on_device();
  net.load_state_dict(source.state_dict());
  EXPECT_TRUE(identical(net.state_dict(), source.state_dict()));
  EXPECT_EQ(net.head.weight.device(), device());
  nn::init::constant_(source.head.weight, 7);
  EXPECT_LT(net.head.weight.amax().item(), 7);
}

TEST(StateDict, ABadOneIsRefusedByNameAndChangesNothing) {
  Net net = net_on_device();
  const StateDict before = snapshot(net);
  StateDict other = Net().state_dict();
  other["head.weight"] = ones({4});
  EXPECT_TRUE(
      throws([&] { net.load_state_dict(other, {.strict = false}); }, {"head.weight", "[4]", "[1, 4]"}));
  other.erase("head.weight");
  EXPECT_TRUE(throws([&] { net.load_state_dict(other); }, {"^load_state_dict", "head.weight"}));
  other["head.weight"] = ones({1, 4});
  other["stranger"] = ones({1});
  EXPECT_TRUE(throws([&] { net.load_state_dict(other); }, {"stranger"}));
  EXPECT_TRUE(identical(net.state_dict(), before));

  other.erase("encoder.fc.bias");
  net.load_state_dict(other, {.strict = false});
  EXPECT_TRUE(equals(net.head.weight, {1, 1, 1, 1}));
  EXPECT_TRUE(identical(net.encoder.fc.bias, before.at("encoder.fc.bias")));
}

TEST(Tying, OneParameterGetsBothGradientsAndStaysTied) {
  Tied tied;
  tied.to(device());
  tied.load_state_dict({{"a.weight", full({1, 1}, 3.0)}, {"b.weight", full({1, 1}, 3.0)}});
  EXPECT_EQ(names(tied.parameters()), Names({"a.weight"}));
  EXPECT_TRUE(tied.a.weight.is_same(tied.b.weight));
  tied.b(tied.a(vec({1}))).backward();
  EXPECT_TRUE(equals(tied.a.weight.grad(), {6}));
  tied.b.freeze();
  EXPECT_FALSE(tied.a.weight.requires_grad());
}

TEST(Tying, AParameterKeepsItsFirstOwnersNameAtEveryDepth) {
  struct Outer : nn::Module {
    Tied& first = child("first", Tied());
    nn::Linear& head = child("head", [&] {
      nn::Linear layer(1, 1, {.bias = false});
      layer.weight = first.a.weight;
      return layer;
    }());
  };
  EXPECT_EQ(names(Outer().parameters()), Names({"first.a.weight"}));
}

TEST(Freeze, KeepsWeightsAndBuffersIdenticalEvenAfterTrain) {
  Net net = net_on_device();
  optim::AdamW optimizer(net.parameters(), {.lr = 0.1});
  train_one_step(net, optimizer);
  net.encoder.freeze();
  net.train();
  EXPECT_FALSE(net.encoder.drop.is_training());
  EXPECT_FALSE(net.encoder.fc.weight.grad().defined());
  EXPECT_EQ(net.parameters().size(), 5U);

  const StateDict encoder = snapshot(net.encoder);
  const Tensor head = net.head.weight.detach().clone();
  train_one_step(net, optimizer);
  EXPECT_TRUE(identical(net.encoder.state_dict(), encoder));
  EXPECT_FALSE(identical(net.head.weight, head));

  net.encoder.unfreeze();
  EXPECT_TRUE(net.encoder.drop.is_training());
  train_one_step(net, optimizer);
  EXPECT_FALSE(identical(net.encoder.fc.weight, encoder.at("fc.weight")));
  EXPECT_EQ(optimizer.state_dict().at("0.step").item(), 2);
  EXPECT_EQ(optimizer.state_dict().at("4.step").item(), 3);
}

TEST(Freeze, GradientsStillReachTheInputButNotAnEarlierForward) {
  nn::Linear layer(2, 1);
  layer.to(device());
  const Tensor x = leaf({1, 2});
  const Tensor earlier = layer(x);
  layer.freeze();
  (earlier + layer(x)).backward();
  EXPECT_TRUE(near(x.grad(), values(2 * layer.weight)));
  EXPECT_FALSE(layer.weight.grad().defined());
}

TEST(Module, ALoadIntoAnUnwritableBufferChangesNothing) {
  struct Net : nn::Module {
    Tensor& first = buffer("a", vec({1}));
    Tensor& second = buffer("b", vec({0}).expand({2}));
  } net;
  EXPECT_TRUE(
      throws([&] { net.load_state_dict({{"a", vec({5})}, {"b", vec({6, 7})}}); }, {"^load_state_dict"}));
  EXPECT_TRUE(equals(net.first, {1}));
}

TEST(ModuleList, NamesItsModulesByPositionAndSurvivesAMove) {
  nn::ModuleList<nn::Linear> first;
  nn::init::ones_(first.append(nn::Linear(1, 2, {.bias = false})).weight);
  nn::init::zeros_(first.append(nn::Linear(2, 1)).weight);
  const nn::ModuleList<nn::Linear> list = std::move(first);
  EXPECT_EQ(names(list.parameters()), Names({"0.weight", "1.weight", "1.bias"}));
  Values sums;
  for (const auto& layer : list) sums.push_back(layer.weight.sum().item());
  EXPECT_EQ(sums, Values({2, 0}));
  EXPECT_EQ(&list[-1], &list[list.size() - 1]);
  EXPECT_TRUE(throws([&] { list[2]; }, {"^ModuleList", "2"}));
}

}  // namespace
}  // namespace lockstep::test
