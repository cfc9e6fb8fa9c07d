// Seeded random training programs on several ranks, with faults on single ranks. After each step, all ranks
// have the same state. A run that is saved and resumed, and one without the calls that are refused, end with
// the same bits, and so do all three with a sharded optimizer.

#include <random>

#include "dist/replicas/replicas.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

constexpr int kStepsPerProgram = 9;

/// What happens around one step. A rank's number says on which; -1 is on none.
struct Events {
  int overflows;          ///< in a micro-batch's backward
  int probe_overflows;    ///< in a plain `grad` after the step
  int drops_overflow;     ///< in a window that all ranks drop before the step's own
  int makes_bad_calls;    ///< which are refused, and then made right
  int changes_rate;       ///< alone, which all must refuse
  bool toggles_freezing;  ///< on all ranks
};

/// The same on all ranks.
struct RanksProgram {
  RanksProgram(uint64_t program_seed, int world_size) : seed(program_seed) {
    std::mt19937_64 random(seed);
    const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
    const auto sometimes = [&] { return below(4) == 0 ? below(world_size) : -1; };
    precision = std::array{F16, F16, BF16, F32}[below(4)];
    accumulation = 1 + below(2);
    samples =
        std::array{20, 23, 26}[below(3)];  // in batches of 3, the last is uneven, and empty on some ranks
    saved_after = 1 + below(kStepsPerProgram - 1);
    for (Events& each : events)
      each = {sometimes(), sometimes(), sometimes(), sometimes(), sometimes(), sometimes() >= 0};
    bucket_cap_mb = below(2) == 0 ? kTinyBuckets.bucket_cap_mb : 25;
    width =
        device().is_cpu() && below(4) == 0 ? 4100 : 6;  // wide enough for a weight to be cut between ranks
  }

  uint64_t seed;
  DType precision;
  int64_t accumulation;
  int64_t samples;
  int64_t saved_after;
  double bucket_cap_mb;
  int64_t width;
  std::array<Events, kStepsPerProgram> events{};
};

class RanksRun {
 public:
  RanksRun(const RanksProgram& program, Group group, bool with_refusals, bool sharded)
      : program_(program),
        group_(group),
        with_refusals_(with_refusals),
        accelerator_({.precision = program.precision,
                      .accumulation_steps = program.accumulation,
                      .seed = program.seed,
                      .device = device(),
                      .group = group,
                      .data_parallel = {.bucket_cap_mb = program.bucket_cap_mb, .shard_optimizer = sharded},
                      .scaler = {.init_scale = 1024, .growth_interval = 2}}),
        loader_(data::TensorDataset({linspace(-2, 2, 4 * program.samples).view({-1, 4})}),
                {.batch_size = 3, .shuffle = true}) {
    accelerator_.prepare("body", body_);
    accelerator_.prepare("head", head_);
    accelerator_.prepare("adam", adam_);
    accelerator_.prepare("sgd", sgd_);
    accelerator_.prepare("loader", loader_);
  }

  /// Saves into `folder` on the way, or resumes from it. Returns the final state.
  StateDict finish(const std::string& folder, bool resumes) {
    if (resumes) stderr_of([&] { accelerator_.load_state(folder); });
    while (accelerator_.steps() < kStepsPerProgram) {
      step(program_.events[accelerator_.steps()]);
      EXPECT_TRUE(same_on_all(group_, joined(state()))) << "after step " << accelerator_.steps();
      if (!resumes && !folder.empty() && accelerator_.steps() == program_.saved_after)
        accelerator_.save_state(folder);
    }
    return state();
  }

 private:
  static Tensor joined(const StateDict& state) {
    Tensors parts;
    for (const auto& [name, value] : state) parts.push_back(value.flatten().to(F64));
    return cat(parts);
  }

  StateDict state() const {
    StateDict all{{"scale", accelerator_.loss_scale().to(Device::cpu())}};
    int number = 0;
    for (const StateDict& part : {body_.state_dict(), head_.state_dict(), adam_.state_dict(),
                                  sgd_.state_dict(), loader_.state_dict()}) {
      ++number;
      for (const auto& [name, value] : part)
        all[std::to_string(number) + name] = value.to(Device::cpu()).clone();
    }
    return all;
  }

  bool is(int rank) const { return group_.rank() == rank; }

  void make_bad_calls(In loss, int rank, bool fills) {
    if (is(rank)) {
      EXPECT_TRUE(throws([&] { accelerator_.backward(loss, {.weight = -1}); }, {"weight"}));
      EXPECT_TRUE(throws([&] { accelerator_.backward(loss.expand({2})); }, {"one element"}));
      EXPECT_TRUE(throws([&] { accelerator_.step(adam_, sgd_); }, {"^step"}));
    }
    // In a backward that communicates, an exception would break the group.
    if (is(rank) && !fills) {
      const Tensor failing = custom_op(
          "failing", {loss}, [](const Tensors& in) { return in[0]; },
          [](const BackwardContext&) -> Tensors { throw Error("not today"); });
      EXPECT_TRUE(throws([&] { accelerator_.backward(failing, {.weight = 5}); }, {"not today"}));
    }
    const auto disagree = [&] {
      is(rank) ? accelerator_.backward(loss, {.weight = 5, .sync = true}) : group_.barrier();
    };
    EXPECT_TRUE(throws<dist::MismatchError>(disagree, {"different collective calls"}));
  }

  void step(const Events& events) {
    const auto autocast = accelerator_.autocast();
    if (events.toggles_freezing) body_.is_training() ? body_.freeze() : body_.unfreeze();
    if (events.drops_overflow >= 0) {
      accelerator_.backward(head_.bias.sum() * (is(events.drops_overflow) ? kInf : 1));
      accelerator_.zero_grad();
    }
    for (int64_t i = 1; i <= program_.accumulation; ++i) {
      const data::Batch batch = loader_.next();
      const Tensor loss =
          mse_loss(head_(body_(batch[0])), batch[0].sum(1, true)) * (is(events.overflows) ? kInf : 1);
      if (with_refusals_ && events.makes_bad_calls >= 0)
        make_bad_calls(loss, events.makes_bad_calls, i == program_.accumulation);
      accelerator_.backward(loss, {.weight = batch.size()});
    }
    if (with_refusals_ && events.changes_rate >= 0) {
      const double rate = sgd_.lr();
      if (is(events.changes_rate)) sgd_.set_lr(rate / 2);
      EXPECT_TRUE(throws<dist::MismatchError>([&] { accelerator_.step(adam_, sgd_); }, {"lr"}));
      sgd_.set_lr(rate);
    }
    accelerator_.step(adam_, sgd_);
    if (is(events.probe_overflows)) accelerator_.grad(head_.bias.sum() * kInf, head_.bias);
  }

  const RanksProgram& program_;
  const dist::ProcessGroup& group_;
  bool with_refusals_;
  training::Accelerator accelerator_;
  nn::Sequential body_{nn::Linear(4, program_.width), nn::BatchNorm1d(program_.width), nn::Tanh(),
                       nn::Dropout(0.25)};
  nn::Linear head_{program_.width, 1};
  optim::AdamW adam_{body_.parameters(), {.lr = 0.01, .max_grad_norm = 1}};
  optim::SGD sgd_{head_.parameters(), {.lr = 0.01, .momentum = 0.5}};
  data::DataLoader loader_;
};

TEST(RandomPrograms, OnRanksStayEqualThroughFaultsAndResumeExactly) {
  const char* wanted = std::getenv("LOCKSTEP_RANDOM_PROGRAMS");
  const int count = wanted != nullptr ? std::stoi(wanted) : device().is_cpu() ? 12 : 1;
  for (const int world_size : {2, 3}) {
    on_ranks(world_size, [&](Group group) {
      for (int seed = 100 * world_size; seed < 100 * world_size + count; ++seed) {
        SCOPED_TRACE(testing::Message() << "seed " << seed);
        const RanksProgram program(seed, world_size);
        const std::string folder =
            shared_folder() + "/" + std::to_string(world_size) + "-" + std::to_string(seed);
        const StateDict unbroken = RanksRun(program, group, false, false).finish("", false);
        EXPECT_TRUE(identical(RanksRun(program, group, false, true).finish("", false), unbroken));
        for (const bool sharded : {false, true}) {
          SCOPED_TRACE(sharded ? "sharded" : "plain");
          const std::string saves = folder + (sharded ? "-sharded" : "-plain");
          EXPECT_TRUE(identical(RanksRun(program, group, true, sharded).finish(saves, false), unbroken));
          EXPECT_TRUE(identical(RanksRun(program, group, true, sharded).finish(saves, true), unbroken));
        }
      }
    });
  }
}

}  // namespace
}  // namespace lockstep::test
