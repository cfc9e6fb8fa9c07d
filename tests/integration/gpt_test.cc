// The benchmark's GPT-2 at a small size, with the plain and with the fused layers. On a GPU its attention is
// cuDNN's in 16 bits, and runs in blocks otherwise.

#include "gpt2.h"
#include "support/reference.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

/// With the weights of `gpt_case` in reference/generate.py.
struct SmallGpt : bench::gpt2::Model {
  explicit SmallGpt(DType dtype)
      : Model({.vocabulary = 11, .context = 6, .layers = 2, .heads = 2, .width = 16}) {
    to(dtype);
    StateDict weights = state_dict();
    for (auto& [name, value] : weights) {
      const Tensor index = arange(value.numel()).to(F64);
      value = (sin(index * index + name.size()) / 4).view(value.shape()).to(dtype);
    }
    load_state_dict(weights);
    to(device());
  }

  Tensor loss_of(In ids, bool fused) {
    const Tensor inputs = ids.slice(1, 0, -1);
    return fused ? fused_loss(inputs, ids.slice(1, 1)) : loss(inputs, ids.slice(1, 1));
  }
};

TEST(SmallGpt, LossAndGradientsMatchPyTorch) {
  const StateDict expected = reference("gpt", F64);
  for (const DType precision : kFloatingTypes) {
    for (const bool fused : {false, true}) {
      // A graph of the gradient takes the plain forms of attention and of the fused layers.
      for (const bool create_graph : {false, true}) {
        SCOPED_TRACE(testing::Message()
                     << precision << (fused ? ", fused" : "") << (create_graph ? ", with a graph" : ""));
        SmallGpt model(precision == F64 ? F64 : F32);
        const amp::Autocast autocast(precision == F64 ? F32 : precision);
        const double limit =
            element_size(precision) == 2 ? tolerance(precision) : reference_tolerance(precision);
        const Tensor loss = model.loss_of(expected.at("ids"), fused);
        EXPECT_TRUE(within(limit, loss, expected.at("loss")));
        const Tensors parameters = model.parameters();
        const Tensors gradients = grad(loss, parameters, {.create_graph = create_graph});
        for (size_t i = 0; i < parameters.size(); ++i) {
          const std::string name = parameters[i].name();
          EXPECT_TRUE(
              within(limit, gradients[i].flatten().slice(0, 0, INT64_MAX, 7), expected.at("grad." + name)))
              << name;
        }
      }
    }
  }
}

TEST(SmallGpt, ReplaysAndCheckpointsGiveTheBitsOfEagerStepsWithALossScale) {
  enum class Way { kEager, kCheckpointed, kCaptured };
  const Tensor batches = integers({4, 2, 7}, 0, 11);
  for (const bool fused : {false, true}) {
    const auto train = [&](Way way) {
      SmallGpt model(F32);
      optim::AdamW optimizer(model.parameters(), {.lr = 0.01, .max_grad_norm = 1});
      amp::GradScaler scaler({.init_scale = 256});
      const CudaGraph::Function step = [&](const Tensors& inputs) {
        const amp::Autocast autocast(F16);
        const auto loss_of = [&](In ids) { return model.loss_of(ids, fused); };
        scaler.backward(way == Way::kCheckpointed ? checkpoint(loss_of, inputs[0]) : loss_of(inputs[0]));
        const Tensor skipped = scaler.step(optimizer).skipped;
        optimizer.zero_grad();
        return Tensors{skipped};
      };
      CudaGraph graph(device(), step);
      for (In ids : batches.unbind())
        EXPECT_FALSE((way == Way::kCaptured ? graph({ids}) : step({ids}))[0].item<bool>());
      EXPECT_EQ(graph.replays(), way == Way::kCaptured && device().is_cuda() ? 2 : 0);
      return snapshot(model);
    };
    const StateDict eager = train(Way::kEager);
    EXPECT_TRUE(identical(train(Way::kCaptured), eager)) << fused;
    EXPECT_TRUE(identical(train(Way::kCheckpointed), eager)) << fused;
  }
}

}  // namespace
}  // namespace lockstep::test
