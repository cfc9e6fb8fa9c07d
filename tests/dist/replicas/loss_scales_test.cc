// Loss scales, and other state beside the weights, stay equal when one rank acts alone.

#include "dist/replicas/replicas.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

TEST(ScalesOnRanks, AnOverflowInOneRanksGradLowersAllScalesAtTheNextStep) {
  on_ranks(2, [](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group);
    optim::SGD optimizer(model.parameters());
    amp::GradScaler scaler;
    if (group.rank() == 1) {
      const auto slope = [&] { return scaler.grad(model.a.to(F16).to(F32), model.a).item(); };
      EXPECT_EQ(slope(), kInf);  // 65536 is beyond f16
      EXPECT_EQ(slope(), 1);
    }
    EXPECT_EQ(scaler.get_scale(), 65536);
    scaler.backward(sloped(model.a, 1));
    EXPECT_FALSE(optimizer.step().skipped.item<bool>());
    EXPECT_EQ(scaler.get_scale(), 32768);
  });
}

TEST(ScalesOnRanks, ARankWithoutABackwardMovesTheRightOneOfTwoScales) {
  on_ranks(2, [](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group);
    optim::SGD first({model.a});
    optim::SGD second({model.b});
    amp::GradScaler first_scaler({.init_scale = 64});
    amp::GradScaler second_scaler({.init_scale = 1024});
    const auto step = [&](amp::GradScaler& scaler, optim::Optimizer& optimizer, In parameter, double slope) {
      optimizer.zero_grad();
      if (slope == 1 || group.rank() == 0) scaler.backward(sloped(parameter, slope));
      optimizer.step();
    };
    step(second_scaler, second, model.b, kInf);
    step(first_scaler, first, model.a, 1);
    step(second_scaler, second, model.b, 1);
    step(first_scaler, first, model.a, kInf);
    EXPECT_EQ(first_scaler.get_scale(), 32);
    EXPECT_EQ(second_scaler.get_scale(), 512);
  });
}

TEST(ScalesOnRanks, OtherStartsMeetAtTheLowestAndOtherIntervalsAreRefused) {
  on_ranks(2, [](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group);
    optim::SGD optimizer(model.parameters());
    amp::GradScaler scaler({.init_scale = 8.0 * (1 + group.rank())});
    scaler.backward(sloped(model.a, 1));
    optimizer.step();
    EXPECT_EQ(scaler.get_scale(), 8);

    optimizer.zero_grad();
    amp::GradScaler other({.growth_interval = 5 + group.rank()});
    other.backward(sloped(model.a, 1));
    EXPECT_TRUE(throws<dist::MismatchError>([&] { optimizer.step(); }, {"growth_interval"}));
  });
}

TEST(ScalesOnRanks, AnUpdateByHandLowersThemTogether) {
  on_ranks(2, [](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group);
    amp::GradScaler scaler({.init_scale = 0x1p18});
    for (int i = 0; i < 5; ++i) {
      scaler.backward(sloped(model.a.to(F16), group.rank()).to(F32) + sloped(model.b, 1), {.sync = true});
      model.zero_grad();
      EXPECT_TRUE(same_on_all(group, scaler.state_dict().at("scale").to(device())));
    }
    EXPECT_EQ(scaler.get_scale(), 0x1p15);
  });
}

TEST(Divergence, AGradientThatIsSpoiledOnOneRankStopsTheStepOnAll) {
  on_ranks(2, [](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group);
    optim::SGD optimizer(model.parameters());
    const Tensor fragile = custom_op(
        "fragile", {model.a}, [](const Tensors& in) { return in[0].sum(); },
        [](const BackwardContext&) -> Tensors { throw Error("a bug"); });
    const Tensor sound = sloped(model.b, 1);
    if (group.rank() == 0) sound.backward();
    if (group.rank() == 1) {
      EXPECT_TRUE(throws([&] { (fragile + sound).backward(); }, {"a bug"}));
    }
    EXPECT_TRUE(throws<dist::MismatchError>([&] { optimizer.step(); }, {"gradient of b", "on rank 1"}));
    EXPECT_TRUE(equals(model.b, {1}));
  });
}

TEST(Divergence, AnExtraBatchOnOneRankStopsTheStepUnlessItsLoaderIsNotTrainedOn) {
  on_ranks(2, [](Group group) {
    training::Accelerator accelerator({.device = device(), .group = group});
    Pair model;
    optim::SGD optimizer(model.parameters());
    data::DataLoader loader(data::TensorDataset({zeros({20})}));
    data::DataLoader preview(data::TensorDataset({zeros({20})}));
    accelerator.prepare("model", model);
    accelerator.prepare("optimizer", optimizer);
    accelerator.prepare("loader", loader);
    accelerator.prepare("preview", preview);
    const auto step = [&](data::DataLoader& extra) {
      if (group.rank() == 0) extra.next();
      accelerator.backward(sloped(model.a, loader.next()[0].item()));
      accelerator.step(optimizer);
    };
    step(preview);
    EXPECT_TRUE(throws<dist::MismatchError>([&] { step(loader); },
                                            {"'loader' is at sample 6 on rank 0 but at sample 4"}));
  });
}

}  // namespace
}  // namespace lockstep::test
