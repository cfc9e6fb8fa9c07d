// A small channels-last ResNet, under all that training puts around it.

#include "dist/replicas/replicas.h"
#include "resnet.h"

namespace lockstep::test {
namespace {

struct SmallResNet : nn::Module {
  explicit SmallResNet(MemoryFormat format) { to(format); }

  Tensor loss(In images) {
    const Tensor features = block(max_pool2d(stem.with_relu(/*fused=*/true, images), 2), /*fused=*/true);
    return square(head(features.mean({2, 3})) - 1).mean();
  }

  bench::resnet::ConvNorm& stem = child("stem", bench::resnet::ConvNorm(3, 8, 3));
  bench::resnet::Block& block = child("block", bench::resnet::Block(8, 8, 1, /*bottleneck=*/false));
  nn::Linear& head = child("head", nn::Linear(8, 1));
};

Tensor images_of_step(int64_t step) { return sin(square(counting({2, 3, 4, 4})) + step); }

TEST(ChannelsLastTraining, TwoRanksStayEqualAndResumeExactlyOrInTheOtherFormat) {
  on_ranks(2, [](Group group) {
    const std::string folder = shared_folder() + "/saves";
    const auto train = [&](MemoryFormat format, bool resumes) {
      training::Accelerator accelerator({.seed = resumes ? 1 : 0, .device = device(), .group = group});
      SmallResNet model(format);
      optim::SGD optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.9});
      accelerator.prepare("model", model);
      accelerator.prepare("optimizer", optimizer);
      Tensor carried = (images_of_step(0) * (resumes ? 0 : 1)).to(format);
      accelerator.prepare("carried", carried);
      if (resumes) accelerator.load_state(folder);
      EXPECT_TRUE(carried.is_contiguous(format) && identical(carried, images_of_step(0)));
      for (int64_t step = accelerator.steps(); step < 4; ++step) {
        if (step == 2 && !resumes) accelerator.save_state(folder);
        accelerator.backward(model.loss(images_of_step(2 * step + group.rank())));
        accelerator.step(optimizer);
        accelerator.zero_grad();
      }
      EXPECT_TRUE(same_on_all(group, flat_weights(model)));
      return flat_weights(model);
    };
    const Tensor unbroken = train(MemoryFormat::ChannelsLast, false);
    EXPECT_TRUE(identical(train(MemoryFormat::ChannelsLast, true), unbroken));
    EXPECT_TRUE(within(1e-5, train(MemoryFormat::Contiguous, true), unbroken));
  });
}

TEST(ChannelsLastTraining, ReplaysAndCheckpointsGiveTheBitsOfEagerSteps) {
  const auto train = [](bool captured, bool checkpointed) {
    const GeneratorGuard seeded(Generator(0));
    SmallResNet model(MemoryFormat::ChannelsLast);
    model.to(device());
    optim::AdamW optimizer(model.parameters(), {.lr = 0.01});
    const CudaGraph::Function step = [&](const Tensors& inputs) {
      EXPECT_TRUE(inputs[0].is_contiguous(MemoryFormat::ChannelsLast));
      const amp::Autocast autocast(BF16);
      const auto loss = [&](In images) { return model.loss(images); };
      (checkpointed ? checkpoint(loss, inputs[0]) : loss(inputs[0])).backward();
      optimizer.step();
      optimizer.zero_grad();
      return Tensors{};
    };
    CudaGraph graph(device(), step);
    for (int i = 0; i < 4; ++i) {
      const Tensors inputs{channels_last(images_of_step(i))};
      captured ? graph(inputs) : step(inputs);
    }
    EXPECT_EQ(graph.replays(), captured && device().is_cuda() ? 2 : 0);
    return snapshot(model);
  };
  const StateDict eager = train(false, false);
  EXPECT_TRUE(identical(train(true, false), eager));
  EXPECT_TRUE(identical(train(false, true), eager));
}

}  // namespace
}  // namespace lockstep::test
