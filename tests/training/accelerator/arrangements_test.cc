// Two models with one summed loss, in every way of arranging their optimizers, against a plain fp32 loop over
// the whole batch.
#include <algorithm>

#include "training/accelerator/accelerator_test.h"

namespace lockstep::test {
namespace {

enum class Arrangement { ClipEach, ClipInStep, ClipJointly, SharedHeadPreparedLater, SharedHeadUnprepared };
using enum Arrangement;

constexpr int64_t kGlobalBatch = 8;
constexpr int64_t kSamples = 11;  // so the second step has three, and on two ranks a short window
constexpr double kEncoderLimit = 0.2;
constexpr double kHeadLimit = 0.3;

/// The two models have the same shapes, so nothing but their names tells their saved states apart.
struct Tandem {
  explicit Tandem(Arrangement given) : arrangement(given) {
    encoder.to(device());
    head.to(device());
    const optim::ParamGroup slow{.params = encoder.parameters(), .lr = 0.1};
    const optim::ParamGroup fast{.params = head.parameters(), .lr = 0.3};
    const auto options = [&](double limit) {
      return optim::SGDOptions{.momentum = 0.9, .max_grad_norm = arrangement == ClipInStep ? limit : kInf};
    };
    optimizers.emplace_back(is_shared() ? std::vector{slow, fast} : std::vector{slow},
                            options(kEncoderLimit));
    if (!is_shared()) optimizers.emplace_back(std::vector{fast}, options(kHeadLimit));
  }

  bool is_shared() const {
    return arrangement == SharedHeadPreparedLater || arrangement == SharedHeadUnprepared;
  }

  Tensor loss(const data::Batch& batch) {
    const Tensor code = tanh(encoder(batch[0]));
    return mse_loss(head(code).to(F32), batch[1]) + square(code).mean();
  }

  /// Notes the norms, since clipping would hide a gradient of the wrong size.
  void update(const auto& clip, const auto& step) {
    if (arrangement == ClipJointly) {
      norms.push_back(clip(parameters(), kHeadLimit).view({1}));
    } else if (arrangement != ClipInStep) {
      norms.push_back(clip(encoder.parameters(), kEncoderLimit).view({1}));
      norms.push_back(clip(head.parameters(), kHeadLimit).view({1}));
    }
    norms.push_back(step({optimizers.begin(), optimizers.end()}).grad_norm);
  }

  Tensors parameters() const { return {encoder.weight, encoder.bias, head.weight, head.bias}; }
  Tensor weights() const {
    Tensors flat;
    for (const Tensor& parameter : parameters()) flat.push_back(parameter.detach().flatten());
    return cat(flat);
  }

  Arrangement arrangement;
  nn::Linear encoder{3, 3};
  nn::Linear head{3, 3};
  std::vector<optim::SGD> optimizers;
  Tensors norms;
};

using Optimizers = std::vector<std::reference_wrapper<optim::Optimizer>>;

struct Outcome {
  Tensor update;
  Tensor norms;
};

Outcome plain_loop(Arrangement arrangement, const data::TensorDataset& dataset) {
  manual_seed(1);
  Tandem tandem(arrangement);
  const Tensor start = tandem.weights();
  data::DataLoader loader(dataset, {.batch_size = kGlobalBatch});
  loader.to(device());
  for (const data::Batch& batch : loader) {
    for (optim::SGD& optimizer : tandem.optimizers) optimizer.zero_grad();
    tandem.loss(batch).backward();
    tandem.update(optim::clip_grad_norm_, [](const Optimizers& all) { return optim::step(all); });
  }
  return {tandem.weights() - start, cat(tandem.norms)};
}

/// Each step is taken by a new run, which starts from other weights, prepares in another order and resumes.
Outcome accelerated_loop(Arrangement arrangement, const data::TensorDataset& dataset, DType precision,
                         const dist::ProcessGroup& group, const std::filesystem::path& folder) {
  Tensor start;
  Tensor end;
  Tensors norms;
  for (const int step : {0, 1}) {
    Accelerator accelerator(here({.precision = precision,
                                  .accumulation_steps = 2,
                                  .seed = 1 + step,
                                  .group = group,
                                  .scaler = {.init_scale = 1024}}));
    Tandem tandem(arrangement);
    data::DataLoader loader(dataset, {.batch_size = kGlobalBatch / 2 / group.world_size(), .seed = 0});
    std::vector<std::function<void()>> preparations{
        [&] { accelerator.prepare("encoder", tandem.encoder); },
        [&] { accelerator.prepare("first", tandem.optimizers[0]); },
        [&] { accelerator.prepare("loader", loader); }};
    if (!tandem.is_shared())
      preparations.emplace_back([&] { accelerator.prepare("second", tandem.optimizers[1]); });
    if (arrangement != SharedHeadUnprepared)
      preparations.emplace_back([&] { accelerator.prepare("head", tandem.head); });
    if (step == 1) std::ranges::reverse(preparations);
    for (const auto& prepare : preparations) prepare();
    if (step == 0) start = tandem.weights();
    if (step == 1) accelerator.load_state(folder);

    for (const data::Batch& batch : loader) {
      const auto autocast = accelerator.autocast();
      accelerator.backward(tandem.loss(batch), {.weight = batch.size()});
      if (accelerator.sync_gradients()) break;
    }
    tandem.update(
        [&](const Tensors& params, double limit) { return accelerator.clip_grad_norm_(params, limit); },
        [&](const Optimizers& all) { return accelerator.step(all); });
    if (step == 0) accelerator.save_state(folder);
    norms.push_back(cat(tandem.norms));
    end = tandem.weights();
  }
  return {end - start, cat(norms)};
}

void check_every_arrangement(const dist::ProcessGroup& group) {
  const data::TensorDataset dataset(
      {sample({kSamples, 3}, F32).to(Device::cpu()), sample({kSamples, 3}, F32, 1, 3).to(Device::cpu())});
  for (const Arrangement arrangement :
       {ClipEach, ClipInStep, ClipJointly, SharedHeadPreparedLater, SharedHeadUnprepared}) {
    const Outcome expected = plain_loop(arrangement, dataset);
    ASSERT_GT(expected.norms[0].item(), kHeadLimit) << "the clipping has to matter";
    for (const auto& [precision, limit] : {std::pair{F32, 1e-5}, {F16, 2e-3}, {BF16, 2e-2}}) {
      SCOPED_TRACE(testing::Message()
                   << "arrangement " << static_cast<int>(arrangement) << " in " << precision);
      const auto run = [&, precision = precision] {
        return accelerated_loop(arrangement, dataset, precision, group, shared_folder());
      };
      if (arrangement == SharedHeadUnprepared && group.world_size() > 1) {
        EXPECT_TRUE(throws(run, {"prepare its model"}));
        continue;
      }
      const Outcome actual = run();
      EXPECT_TRUE(within(limit, actual.update, expected.update));
      EXPECT_TRUE(within(limit, actual.norms, expected.norms));
    }
  }
}

TEST(TwoModels, EveryArrangementMatchesFp32OnOneRank) { on_ranks(1, check_every_arrangement); }
TEST(TwoModels, EveryArrangementMatchesFp32OnTwoRanksOrIsRefused) { on_ranks(2, check_every_arrangement); }

}  // namespace
}  // namespace lockstep::test
