// `shard_optimizer` with `DataParallel`. What is expected is what the same program gives without it, which
// the other tests check against arithmetic and PyTorch.
#include <lockstep/core/autograd/loss_scale.h>
#include <lockstep/dist/replicas/bucket_layout.h>
#include <lockstep/kernels/calls/update.h>

#include "dist/replicas/replicas.h"
#include "optim/lion.h"

namespace lockstep::test {
namespace {

using dist::DataParallelOptions;
using kernels::kChunk;

constexpr DataParallelOptions kSharded{.shard_optimizer = true};

Tensor waves(const Shape& shape, DType dtype) {
  return sin(arange(1.0, shape.numel() + 1)).view(shape).to(dtype).to(device());
}

/// `wide` is cut between ranks, and the others are too small for that.
struct Uneven : nn::Module {
  Tensor& wide = parameter("wide", waves({3, kChunk - 7}, F32));
  Tensor& small = parameter("small", waves({5, 3}, F32));
  Tensor& precise = parameter("precise", waves({4, 2}, F64));
  Tensor& none = parameter("none", zeros({0, 2}, on_device()));

  /// Its gradients differ from rank to rank, and their sums are rounded.
  Tensor loss(Group group, double shift = 0) const {
    const auto term = [&](In x) { return sin(x * (1.7 + group.rank()) + shift).sum().to(F32); };
    return term(wide) + term(small) + term(precise) + none.sum();
  }
};

StateDict on_host(const std::vector<StateDict>& parts) {
  StateDict all;
  for (size_t i = 0; i < parts.size(); ++i) {
    for (const auto& [name, value] : parts[i])
      all[std::to_string(i) + '/' + name] = value.to(Device::cpu()).clone();
  }
  return all;
}

void expect_same_bits_both_ways(const std::function<StateDict(Group, const DataParallelOptions&)>& program,
                                bool compressed = false) {
  on_ranks(3, [&](Group group) {
    const StateDict plain = program(group, {.bf16_compression = compressed});
    const DataParallelOptions sharded{.bf16_compression = compressed, .shard_optimizer = true};
    EXPECT_TRUE(identical(program(group, sharded), plain));
    if (device().is_cuda()) return;
    setenv("LOCKSTEP_NO_SHARED_MEMORY", "1", 1);  // as on several machines
    EXPECT_TRUE(identical(program(dist::init_process_group(), sharded), plain));
  });
}

TEST(BucketLayout, CutsTensorsOnlyAtChunksAndPadsLittle) {
  std::vector<int64_t> small(5000, 1000);
  std::vector<int64_t> mixed(300);
  for (int64_t i = 0; i < 300; ++i) mixed[i] = i % 3 == 0 ? 50'000 + 77 * i : i;
  for (const std::vector<int64_t>& sizes : {small, mixed}) {
    for (const int ranks : {1, 2, 3, 4, 8}) {
      const auto [offsets, per_rank] = detail::lay_out_bucket(sizes, ranks);
      int64_t total = 0;
      for (size_t i = 0; i < sizes.size(); total += sizes[i++]) {
        EXPECT_LE(offsets[i] + sizes[i], i + 1 < sizes.size() ? offsets[i + 1] : ranks * per_rank);
        for (int64_t cut = (offsets[i] / per_rank + 1) * per_rank; cut < offsets[i] + sizes[i];
             cut += per_rank)
          EXPECT_EQ((cut - offsets[i]) % kChunk, 0);
      }
      EXPECT_LT(ranks * per_rank, total * 1.05);
    }
  }
  EXPECT_EQ(detail::lay_out_bucket(std::vector<int64_t>{1000, 50'000}, 2).offsets[1], kChunk);
  EXPECT_EQ(detail::choose_owners(std::vector<int64_t>{2, 9, 4, 3}, 2), (std::vector{1, 0, 1, 1}));
}

TEST(Sharding, ClipsAndStepsAlikeWithAndWithoutCompression) {
  for (const bool compressed : {false, true}) {
    const auto program = [](Group group, const DataParallelOptions& options) {
      Uneven model;
      const dist::DataParallel ddp(model, group, options);
      optim::SGD sgd(model.parameters(), {.lr = 0.1, .momentum = 0.9, .max_grad_norm = 2});
      StateDict norms;
      for (const bool sync : {true, false}) {
        sgd.zero_grad();
        model.loss(group).backward({.sync = sync});
        norms["before"] = optim::clip_grad_norm_(model.parameters(), 3);
        norms["after"] = sgd.step().grad_norm;
      }
      EXPECT_TRUE(near(norms["after"], {3}, 1e-4));
      return on_host({model.state_dict(), sgd.state_dict(), norms});
    };
    expect_same_bits_both_ways(program, compressed);
  }
}

TEST(Sharding, ASecondSyncBackwardAddsToTheFirstAlike) {
  expect_same_bits_both_ways([](Group group, const DataParallelOptions& options) {
    Uneven model;
    const dist::DataParallel ddp(model, group, options);
    optim::Adam adam(model.parameters());
    model.loss(group).backward({.weight = 1 + group.rank(), .sync = true});
    sloped(model.small, 0.3).backward({.weight = 2, .sync = true});
    adam.step();
    model.loss(group, 1).backward({.weight = 3, .sync = true});  // with no zero_grad
    adam.step();
    return on_host({model.state_dict(), adam.state_dict()});
  });
}

TEST(Sharding, ABackwardOnOneRankAddsToAReducedGradient) {
  on_ranks(3, [](Group group) {
    Uneven model;
    const dist::DataParallel ddp(model, group, kSharded);
    optim::SGD sgd(model.parameters(), {.lr = 1});
    const Tensor before = model.wide.detach().clone();
    // Rank 0 has no weight of its own, but owns a piece of the sum.
    if (group.rank() > 0) sloped(model.wide, 4 * group.rank()).backward({.weight = 1});
    optim::clip_grad_norm_(model.parameters(), 1e9);
    if (group.rank() < 2) sloped(model.wide, 10).backward({.weight = 1});
    EXPECT_TRUE(throws([&] { model.wide.grad(); }, {"only its share"}));
    sgd.step();
    EXPECT_TRUE(identical(model.wide.detach(), before - (4 + 8 + 10 + 10) / 4));
  });
}

TEST(Sharding, AGradientIsTrueOrRefused) {
  on_ranks(2, [](Group group) {
    Pair model;
    {
      const dist::DataParallel ddp(model, group, kSharded);
      optim::SGD sgd(model.parameters(), {.lr = 1});
      sloped(model.a, 1 + group.rank()).backward();
      EXPECT_TRUE(equals(model.a.grad(), {1.0 + group.rank()}));
      sgd.step();
      EXPECT_TRUE(
          throws([&] { model.a.grad(); }, {"^grad: the gradient of a", "only its share", "clip_grad_norm_"}));
      EXPECT_FALSE(model.b.grad().defined());

      if (group.rank() == 1) model.a.set_grad(vec({5}));
      EXPECT_TRUE(throws<dist::MismatchError>([&] { sgd.step(); }, {"replaced on rank 1 but not on rank 0"}));
      model.a.set_grad(vec({5}));
      sgd.step();
      EXPECT_TRUE(equals(model.a, {1 - 1.5 - 5}));
    }
    EXPECT_TRUE(throws([&] { optim::SGD(model.parameters()).step(); }, {"only its share", "zero_grad()"}));
    EXPECT_TRUE(throws([&] { sloped(model.a, 1).backward(); }, {"only its share", "zero_grad()"}));
  });
}

TEST(Sharding, TheRefusalsAdviceGivesTheMeanGradient) {
  on_ranks(2, [](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group, kSharded);
    const Tensor loss = sloped(model.a, 1 + group.rank());
    const Tensor mean = grad(loss, model.a, {.retain_graph = true}).detach();
    group.all_reduce(mean, dist::ReduceOp::Avg);
    EXPECT_TRUE(equals(mean, {1.5}));
    loss.backward({.sync = true});
    EXPECT_TRUE(throws([&] { model.a.grad(); }, {"grad(loss, parameter).detach()", "all_reduce"}));
  });
}

TEST(Sharding, AGradientThatOneRankHasClearedIsAnErrorOnlyWhenItIsUsed) {
  on_ranks(2, [](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group, kSharded);
    optim::SGD first({model.a}, {.lr = 1});
    optim::SGD second({model.b}, {.lr = 1});
    sloped(model.a, 2).backward();
    first.step();
    if (group.rank() == 0) first.zero_grad();
    sloped(model.b, 3).backward();
    second.step();
    EXPECT_TRUE(equals(flat_weights(model), {-1, -2}));
    EXPECT_TRUE(
        throws<dist::MismatchError>([&] { first.step(); }, {"rank 1 has only its share", "zero_grad()"}));
  });
}

TEST(Sharding, AnOverflowThatIsDroppedWithoutAStepHalvesEveryRanksScale) {
  on_ranks(3, [](Group group) {
    Uneven model;
    const dist::DataParallel ddp(model, group, kSharded);
    amp::GradScaler scaler({.init_scale = 1024});
    for (const bool sync : {true, false}) {
      // Only rank 1 overflows, in an element that rank 0 owns.
      const Tensor loss = model.loss(group) + model.small[0][0] * (group.rank() == 1 ? kInf : 1);
      scaler.backward(loss, {.sync = sync});
      if (!sync) optim::clip_grad_norm_(model.parameters(), 1);
      model.wide.set_grad({});  // which is finite
      EXPECT_EQ(detail::state_of(scaler)->own.scale.item(), sync ? 1024 : 512);
      model.zero_grad();
      EXPECT_EQ(detail::state_of(scaler)->own.scale.item(), sync ? 512 : 256);
    }
  });
}

TEST(Sharding, ADroppedOverflowOnEitherOfTwoDevicesHalvesEveryRanksScale) {
  if (device().is_cpu()) GTEST_SKIP() << "it needs a GPU beside the CPU";
  struct Split : nn::Module {
    Tensor& on_cpu = parameter("on_cpu", ones({1}));
    Tensor& on_gpu = parameter("on_gpu", ones({1}, on_device()));
  };
  on_ranks(2, [](Group group) {
    Split model;
    const dist::DataParallel ddp(model, group, kSharded);
    amp::GradScaler scaler({.init_scale = 1024});
    double expected = 1024;
    for (const Tensor& overflowing : {model.on_cpu, model.on_gpu}) {
      // Rank 0 owns both elements, so rank 1 has no piece of the overflow.
      const Tensor loss = model.on_cpu.to(device()) + model.on_gpu +
                          (overflowing * (group.rank() == 0 ? kInf : 1)).to(device());
      scaler.backward(loss.sum(), {.sync = true});
      model.zero_grad();
      expected /= 2;
      EXPECT_EQ(detail::state_of(scaler)->own.scale.item(), expected);
    }
  });
}

TEST(Sharding, StateFollowsFreezingAndOutlivesItsDataParallel) {
  expect_same_bits_both_ways([](Group group, const DataParallelOptions& options) {
    Uneven model;
    optim::AdamW adam(model.parameters(), {.lr = 0.1});
    const auto step = [&](Group ranks) {
      adam.zero_grad();
      model.loss(ranks).backward();
      adam.step();
    };
    step(dist::ProcessGroup());
    {
      const dist::DataParallel ddp(model, group, options);
      step(group);
      for (const Tensor& frozen : {model.small, model.wide}) {
        frozen.requires_grad_(false);
        step(group);
        frozen.requires_grad_(true);
      }
      step(group);
    }
    const StateDict after_its_end = adam.state_dict();
    step(group);
    return on_host({model.state_dict(), adam.state_dict(), after_its_end});
  });
}

TEST(Sharding, StateMovesToAnotherGroupWithAFrozenParameter) {
  expect_same_bits_both_ways([](Group /*group*/, const DataParallelOptions& options) {
    Uneven model;
    optim::AdamW adam(model.parameters(), {.lr = 0.1});
    for (const bool trains_all : {true, false, true}) {
      const dist::ProcessGroup group = dist::init_process_group();
      model.small.requires_grad_(trains_all);
      const dist::DataParallel ddp(model, group, options);
      adam.zero_grad();
      model.loss(group).backward();
      adam.step();
    }
    return on_host({model.state_dict(), adam.state_dict()});
  });
}

TEST(Sharding, AHugeTensorIsGatheredInRoundsOfBoundedSize) {
  if (device().is_cuda()) GTEST_SKIP() << "the emulator is too slow for millions of parameters";
  const auto check = [](Group group) {
    nn::Embedding table(20'000, 1000);
    const dist::DataParallel ddp(table, group, kSharded);
    optim::SGD sgd(table.parameters(), {.lr = 1});
    const Tensor expected = table.weight.detach() - 3;
    sloped(table.weight, 3).backward({.sync = true});
    reset_peak_memory_stats(device());
    const int64_t before = memory_stats(device()).live_bytes;
    sgd.step();
    EXPECT_LT(memory_stats(device()).peak_bytes - before, 33 << 20);
    EXPECT_TRUE((table.weight == expected).all().item<bool>());
  };
  on_processes(2, [&](int /*rank*/) {
    for (const char* without_shared_memory : {"0", "1"}) {
      setenv("LOCKSTEP_NO_SHARED_MEMORY", without_shared_memory, 1);
      check(dist::init_process_group());
    }
  });
}

TEST(Sharding, WorksBesideAPlainModelAndLocalParameters) {
  expect_same_bits_both_ways([](Group group, const DataParallelOptions& options) {
    Uneven model;
    Pair other;
    dist::mark_local({other.b});
    const dist::DataParallel first(model, group, options);
    const dist::DataParallel second(other, group);
    optim::Adam adam({other.a, model.wide, other.b, model.small}, {.max_grad_norm = 1});
    (model.loss(group) + sloped(other.a, 90) + sloped(other.b, 70 * group.rank())).backward({.sync = true});
    EXPECT_TRUE(equals(other.a.grad(), {90}));
    const Tensor norm = adam.step().grad_norm;
    return on_host({model.state_dict(), other.state_dict(), adam.state_dict(), {{"norm", norm}}});
  });
}

TEST(Sharding, RulesThatNeedWholeTensorsLeaveTheirGradientsVisible) {
  expect_same_bits_both_ways([](Group group, const DataParallelOptions& options) {
    Uneven model;
    const dist::DataParallel ddp(model, group, options);
    optim::Adafactor adafactor({model.wide, model.precise}, {.beta1 = 0.5});
    optim::Muon muon({model.small});
    optim::SGD decay({model.small, model.wide}, {.lr = 0.01, .momentum = 0.5, .weight_decay = 0.1});
    for (int i = 0; i < 2; ++i) {
      model.zero_grad();
      model.loss(group).backward({.sync = true});
      optim::clip_grad_norm_(model.parameters(), 5);
      optim::step(adafactor, muon, decay);
    }
    return on_host({model.state_dict(),
                    adafactor.state_dict(),
                    muon.state_dict(),
                    decay.state_dict(),
                    {{"grad", model.wide.grad()}}});
  });
}

TEST(Sharding, ARuleThatNeedsWholeTensorsOnOneRankAloneIsNamed) {
  on_ranks(2, [](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group, kSharded);
    std::optional<optim::RMSprop> extra;
    if (group.rank() == 1) extra.emplace(std::vector{model.b});
    const auto backward = [&] { sloped(model.b, 3).backward({.sync = true}); };
    EXPECT_TRUE(throws<dist::MismatchError>(
        backward, {"b has an optimizer that needs whole tensors on rank 1 but not on rank 0"}));
    extra.reset();
    backward();
    optim::SGD(model.parameters(), {.lr = 1}).step();
    EXPECT_TRUE(equals(flat_weights(model), {1, -2}));
  });
}

class FragileRule : public optim::Optimizer {
 public:
  explicit FragileRule(const std::vector<Tensor>& params)
      : Optimizer("Fragile", {}, {{.params = params}}, {}) {}
  std::string failing;
  std::string mismatching;
  mutable int updates = 0;

 private:
  void update(const optim::ParamUpdate& step) const override {
    ++updates;
    step.param.sub_(step.grad);
    if (step.param.name() == failing) throw OutOfMemoryError("no room for " + failing);
    if (step.param.name() == mismatching) throw dist::MismatchError("of another group");
  }
};

TEST(Sharding, AnUpdateThatThrowsOnItsOwnerChangesNothingAnywhere) {
  on_ranks(2, [](Group group) {
    Pair model;
    const dist::DataParallel ddp(model, group, kSharded);
    FragileRule rule(model.parameters());
    (sloped(model.a, 2) + sloped(model.b, 3)).backward();
    rule.failing = "b";
    EXPECT_TRUE(throws<OutOfMemoryError>([&] { rule.step(); }, {"no room for b"}));
    EXPECT_TRUE(equals(flat_weights(model), {1, 1}));
    EXPECT_EQ(rule.applied_steps(), 0);
    rule.failing = "";
    rule.step();
    EXPECT_TRUE(equals(flat_weights(model), {-1, -2}));
    EXPECT_EQ(rule.updates, 2);  // one tensor, twice
    rule.mismatching = "a";
    EXPECT_TRUE(throws([&] { rule.step(); }, {"^of another group"}));
    EXPECT_TRUE(equals(flat_weights(model), {-1, -2}));
  });
}

TEST(Sharding, StateDictIsCollectiveAndLoadsBack) {
  on_ranks(2, [](Group group) {
    Uneven model;
    const dist::DataParallel ddp(model, group, kSharded);
    Lion lion(model.parameters());
    model.loss(group).backward();
    lion.step();
    const auto alone = [&] { group.rank() == 0 ? static_cast<void>(lion.state_dict()) : group.barrier(); };
    EXPECT_TRUE(throws<dist::MismatchError>(
        alone, {"rank 0 called state_dict of a sharded optimizer", "save_state"}));
    const StateDict state = lion.state_dict();
    EXPECT_EQ(state.at("0.exp_avg").shape(), model.wide.shape());
    Lion other(model.parameters());
    other.load_state_dict(state);
    EXPECT_TRUE(identical(other.state_dict(), state));
  });
}

TEST(Sharding, MustBeAskedForOnAllRanks) {
  on_ranks(2, [](Group group) {
    Pair model;
    const auto make = [&] {
      const dist::DataParallel ddp(model, group, {.shard_optimizer = group.rank() == 1});
    };
    EXPECT_TRUE(throws<dist::MismatchError>(make, {"rank 1 called DataParallel", "shard_optimizer"}));
  });
}

TEST(Sharding, LeavesTenBytesPerParameterAndAShareOfEight) {
  if (device().is_cuda()) GTEST_SKIP() << "the emulator is too slow for millions of parameters";
  on_ranks(4, [](Group group) {
    for (const auto& [count, width] : {std::pair(4, 1000), std::pair(2000, 32)}) {
      const int64_t before = memory_stats(device()).live_bytes;
      nn::Sequential model;
      for (int i = 0; i < count; ++i) model.append(nn::Linear(width, width, {.bias = false}));
      const dist::DataParallel ddp(model, group, kSharded);
      optim::AdamW adam(model.parameters());
      const auto expect_its_share = [&, parameters = double{1} * count * width * width] {
        EXPECT_LT((memory_stats(device()).live_bytes - before) / parameters, 1.05 * (10 + 8.0 / 4));
      };
      const auto step = [&, width = width] {
        const amp::Autocast autocast(BF16);
        adam.zero_grad();
        model(ones({1, width})).sum().backward({.sync = true});
        adam.step();
      };
      step();
      expect_its_share();
      adam.load_state_dict(adam.state_dict());
      expect_its_share();
      step();
      expect_its_share();
    }
  });
}

}  // namespace
}  // namespace lockstep::test
