// Looking into a model: names, printing and hooks; and building one without drawing its weights.

#include <sstream>

#include "support/support.h"

namespace lockstep::test {
namespace {

struct Inspected : nn::Module {
  Tensor operator()(In x) { return head(body(x)); }

  nn::Sequential& body =
      child("body", nn::Sequential(nn::Linear(40, 30), nn::BatchNorm1d(30), nn::Identity()));
  nn::Linear& head = child("head", nn::Linear(30, 1, {.bias = false}));
};

template <class Named>
std::vector<std::string> paths_of(const Named& named) {
  std::vector<std::string> paths;
  paths.reserve(named.size());
  for (const auto& entry : named) paths.push_back(entry.first);
  return paths;
}

TEST(Inspection, NamesFollowTheTree) {
  using Names = std::vector<std::string>;
  Inspected model;
  EXPECT_EQ(paths_of(model.named_parameters()),
            Names({"body.0.weight", "body.0.bias", "body.1.weight", "body.1.bias", "head.weight"}));
  EXPECT_EQ(paths_of(model.body.named_buffers()),
            Names({"1.running_mean", "1.running_var", "1.num_batches_tracked"}));
  EXPECT_EQ(paths_of(model.named_modules()), Names({"", "body", "body.0", "body.1", "body.2", "head"}));
  EXPECT_EQ(model.named_modules().back().second, &model.head);
}

TEST(Inspection, AModelPrintsAsATreeWithItsCounts) {
  Inspected model;
  model.head.freeze();
  std::ostringstream text;
  text << model;
  EXPECT_EQ(text.str(),
            "Inspected, 1,320 parameters, 30 frozen\n"
            "  body: Sequential, 1,290 parameters\n"
            "    0: Linear(weight [30, 40], bias [30]), 1,230 parameters\n"
            "    1: BatchNorm1d(weight [30], bias [30]), 60 parameters\n"
            "    2: Identity\n"
            "  head: Linear(weight [1, 30]), 30 parameters, 30 frozen");
}

TEST(ForwardHooks, ReadOrReplaceAnOutputUntilTheyAreRemoved) {
  Inspected model;
  model.to(device());
  const Tensor x = sample({3, 40}, F32);
  const Tensor plain = model(x);
  std::vector<Shape> seen;
  for (const auto& [path, module] : model.body.named_modules()) {
    module->register_forward_hook([&](In input, In /*output*/) { seen.push_back(input.shape()); });
  }
  const nn::RemovableHandle handle =
      model.head.register_forward_hook([](In /*input*/, In output) { return 2 * output; });
  EXPECT_TRUE(identical(model(x), 2 * plain));
  EXPECT_EQ(seen, (std::vector<Shape>{{3, 40}, {3, 30}, {3, 30}, {3, 40}}));
  handle.remove();
  EXPECT_TRUE(identical(model(x), plain));
  EXPECT_TRUE(throws([&] { model.register_forward_hook([](In, In y) { return y; }); },
                     {"^register_forward_hook", "Sequential"}));
}

TEST(ForwardHooks, ReachAFusedLayerAndAGraphThatWasCapturedBefore) {
  nn::BatchNorm1d norm(2, {.track_running_stats = false});
  norm.to(device());
  CudaGraph graph(device(), [&](const Tensors& inputs) { return Tensors{norm.with_relu(inputs[0])}; });
  const Tensor x = vec({1, 5, 3, 1}).view({2, 2});
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(near(graph({x})[0], {0, 1, 1, 0}));
  norm.register_forward_hook([](In /*input*/, In output) { return -output; });
  EXPECT_TRUE(near(graph({x})[0], {1, 0, 0, 1}));
}

TEST(SkipInit, DrawsNothingAndLeavesUnloadedWeightsNan) {
  const auto build = [] {
    return nn::Sequential(nn::Embedding(3, 4), nn::Linear(4, 4), nn::Conv1d(4, 4, 1));
  };
  const nn::Sequential source = build();
  const StateDict generator = default_generator().state_dict();
  nn::Sequential model = [&] {
    const nn::SkipInit skip;
    const nn::LSTM lstm(2, 2);
    const nn::MultiheadAttention attention(4, 2);
    return build();
  }();
  EXPECT_TRUE(identical(default_generator().state_dict(), generator));
  for (In parameter : model.parameters()) EXPECT_TRUE(isnan(parameter).all().item<bool>());
  model.load_state_dict(source.state_dict());
  EXPECT_TRUE(identical(model.state_dict(), source.state_dict()));
  EXPECT_TRUE(isfinite(nn::Linear(2, 2).weight).all().item<bool>());
}

}  // namespace
}  // namespace lockstep::test
