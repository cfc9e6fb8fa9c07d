#include "dist/replicas/replicas.h"

namespace lockstep::test {
namespace {

using optim::ReduceLROnPlateau;

/// The learning rate, at first 1, after each metric.
Values rates(const optim::ReduceLROnPlateauOptions& options, const Values& metrics) {
  optim::SGD optimizer({leaf({0})}, {.lr = 1});
  ReduceLROnPlateau plateau(optimizer, options);
  Values result;
  for (const double metric : metrics) {
    const double before = optimizer.lr();
    const bool cut = plateau.step(metric);
    EXPECT_EQ(cut, optimizer.lr() != before);
    result.push_back(optimizer.lr());
  }
  return result;
}

TEST(Plateau, AConstantMetricIsAPlateauWhateverItsSign) {
  for (const auto mode : {optim::PlateauMode::Min, optim::PlateauMode::Max}) {
    for (const double metric : {-1.0, 0.0, 1.0})
      EXPECT_EQ(rates({.mode = mode, .patience = 2}, Values(4, metric)), (Values{1, 1, 1, 0.1}));
  }
}

TEST(Plateau, OnlyAChangeBeyondTheThresholdIsAnImprovement) {
  optim::ReduceLROnPlateauOptions options{.factor = 0.5, .patience = 0, .threshold = 0.25};
  EXPECT_EQ(rates(options, {8, 7, 5, kNan, 3}), (Values{1, 0.5, 0.5, 0.25, 0.25}));
  options.mode = optim::PlateauMode::Max;
  EXPECT_EQ(rates(options, {8, 9, 11}), (Values{1, 0.5, 0.5}));
  options.threshold_mode = optim::ThresholdMode::Abs;
  EXPECT_EQ(rates(options, {8, 9, 9.25}), (Values{1, 1, 0.5}));
}

TEST(Plateau, CooldownFloorAndEpsLimitTheCuts) {
  EXPECT_EQ(rates({.factor = 0.5, .patience = 0, .cooldown = 2}, Values(5, 1)),
            (Values{1, 0.5, 0.5, 0.5, 0.25}));
  EXPECT_EQ(rates({.factor = 0.5, .patience = 0, .min_lr = {0.4}}, Values(4, 1)), (Values{1, 0.5, 0.4, 0.4}));
  EXPECT_EQ(rates({.factor = 0.5, .patience = 0, .eps = 0.3}, Values(3, 1)), (Values{1, 0.5, 0.5}));
}

TEST(Plateau, EachGroupHasItsOwnFloor) {
  optim::SGD optimizer(
      std::vector<optim::ParamGroup>{{.params = {leaf({0})}}, {.params = {leaf({0})}, .lr = 2}}, {.lr = 1});
  ReduceLROnPlateau plateau(optimizer, {.factor = 0.25, .patience = 0, .min_lr = {0, 1}});
  plateau.step(1);
  plateau.step(1);
  EXPECT_EQ((Values{optimizer.lr(0), optimizer.lr(1)}), (Values{0.25, 1}));
}

TEST(Plateau, ItsStateResumesTheCount) {
  optim::SGD optimizer({leaf({0})});
  ReduceLROnPlateau first(optimizer, {.patience = 1});
  first.step(0.1);
  first.step(0.1);
  ReduceLROnPlateau second(optimizer, {.patience = 1});
  second.load_state_dict(first.state_dict());
  EXPECT_TRUE(second.step(0.1));
  EXPECT_TRUE(throws([&] { second.load_state_dict({}); }, {"best"}));
}

TEST(Plateau, BadOptionsAndAMissingMetricAreRefused) {
  optim::SGD optimizer({leaf({0})});
  EXPECT_TRUE(throws([&] { ReduceLROnPlateau(optimizer, {.factor = 1}); }, {"factor"}));
  EXPECT_TRUE(throws([&] { ReduceLROnPlateau(optimizer, {.patience = -1}); }, {"patience"}));
  EXPECT_TRUE(throws([&] { ReduceLROnPlateau(optimizer, {.threshold = kNan}); }, {"threshold"}));
  EXPECT_TRUE(throws([&] { ReduceLROnPlateau(optimizer, {.min_lr = {0, 0}}); }, {"min_lr has 2 values"}));
  EXPECT_TRUE(throws([&] { ReduceLROnPlateau(optimizer).step(); }, {"needs a metric"}));
}

TEST(Plateau, AllRanksTakeTheSameDecision) {
  on_ranks(3, [](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group);
    optim::SGD optimizer(model.parameters(), {.lr = 1});
    ReduceLROnPlateau plateau(optimizer, {.factor = 0.5, .patience = 0});
    const auto on_first = [&](double metric) {
      return group.rank() == 0 ? std::optional(metric) : std::nullopt;
    };
    EXPECT_FALSE(plateau.step(on_first(3)));
    EXPECT_TRUE(plateau.step(on_first(3)));
    EXPECT_FALSE(plateau.step(2.0 * group.rank()));  // the mean is 2, though rank 2 alone got worse
    EXPECT_EQ(plateau.state_dict().at("best").item(), 2);
    EXPECT_EQ(optimizer.lr(), 0.5);

    EXPECT_TRUE(throws([&] { plateau.step(); }, {"no rank passed a metric"}));
    EXPECT_TRUE(throws([&] { group.rank() == 0 ? void(plateau.step(1)) : void(optimizer.step()); },
                       {"ReduceLROnPlateau::step", "step of SGD"}));
  });
}

}  // namespace
}  // namespace lockstep::test
