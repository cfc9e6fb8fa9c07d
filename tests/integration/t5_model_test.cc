// The T5 of samples/encoder_decoder against the values that reference/generate_t5.py took from
// `transformers`.

#include <algorithm>

#include "encoder_decoder/tasks.h"
#include "support/reference.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

const std::string kModels = LOCKSTEP_TEST_DIR "/reference/t5/";

class T5Model : public testing::TestWithParam<const char*> {
 protected:
  T5Model() { model_.to(device()); }

  Tensor loss(const t5::Model& model) const { return model.loss(source_, mask_, labels_); }

  t5::Model model_ = t5::load_folder(kModels + GetParam()).model;
  const StateDict expected_ = load_safetensors(kModels + GetParam() + ".safetensors", device());
  const Tensor source_ = expected_.at("source");
  const Tensor mask_ = expected_.at("mask");
  const Tensor labels_ = expected_.at("labels");
};

INSTANTIATE_TEST_SUITE_P(Variants, T5Model, testing::Values("relu", "gated"),
                         [](const auto& info) { return std::string(info.param); });

TEST_P(T5Model, HasTheLogitsAndGradientsOfTransformers) {
  EXPECT_TRUE(matches(model_(source_, mask_, labels_), expected_.at("logits"), 2e-5));
  loss(model_).backward();
  const StateDict gradients = section(expected_, "gradient.");
  ASSERT_EQ(model_.parameters().size(), gradients.size());
  for (const Tensor& parameter : model_.parameters())
    EXPECT_TRUE(within(2e-5, parameter.grad(), gradients.at(parameter.name()))) << parameter.name();
}

TEST_P(T5Model, FollowsTransformersThroughTenAdafactorSteps) {
  StateDict start;
  for (const Tensor& parameter : model_.parameters()) start[parameter.name()] = parameter.detach().clone();
  optim::Adafactor optimizer(model_.parameters());
  for (const double expected_loss : values(expected_.at("losses"))) {
    optimizer.zero_grad();
    const Tensor value = loss(model_);
    EXPECT_NEAR(value.item(), expected_loss, 2e-5);
    value.backward();
    optimizer.step();
  }
  for (const Tensor& parameter : model_.parameters()) {
    const Tensor& from = start.at(parameter.name());
    EXPECT_TRUE(within(5e-3, parameter.detach() - from, expected_.at("trained." + parameter.name()) - from))
        << parameter.name();
  }
}

TEST_P(T5Model, GeneratesTheTokensOfTransformers) {
  std::vector<t5::Ids> sources;
  std::vector<t5::Ids> expected;
  for (int64_t row = 0; row < source_.size(0); ++row) {
    sources.push_back(source_[row].slice(0, 0, mask_[row].sum().item<int64_t>()).to_vector<int64_t>());
    t5::Ids& ids = expected.emplace_back(expected_.at("greedy")[row].to_vector<int64_t>());
    if (const auto end = std::ranges::find(ids, t5::kEnd); end != ids.end()) ids.erase(end + 1, ids.end());
  }
  EXPECT_EQ(t5::generate(model_, sources, 12), expected);
}

TEST_P(T5Model, GivesTheSameLogitsTokenByTokenFromItsCache) {
  const NoGrad no_grad;
  const t5::Context encoded = model_.encode(source_, mask_);
  const Tensor ids = cat({zeros({1, 1}, on_device(I64)), labels_.slice(0, 1, 2)}, 1).expand({3, -1});
  hub::DynamicCache cache;
  for (int64_t i = 0; i < labels_.size(1); ++i)
    EXPECT_TRUE(matches(model_.decode(ids.slice(1, i, i + 1), encoded, &cache)[1][0],
                        expected_.at("logits")[1][i], 2e-5));
  EXPECT_TRUE(throws([&] { model_.decode(ids, encoded, &cache); }, {"one token at a time"}));
}

TEST_P(T5Model, HasTheSameGradientsWithCheckpointedActivationsAndDropout) {
  const auto gradients = [&](bool checkpointed) {
    t5::Config config = model_.config;
    config.dropout_rate = 0.25;
    const GeneratorGuard seeded{Generator(1)};
    t5::Model model(config);
    model.to(device());
    model.encoder.checkpoint_activations = model.decoder.checkpoint_activations = checkpointed;
    loss(model).backward();
    StateDict result;
    for (const Tensor& parameter : model.parameters()) result[parameter.name()] = parameter.grad();
    return result;
  };
  EXPECT_TRUE(identical(gradients(true), gradients(false)));
}

TEST_P(T5Model, GivesAnEmptyBatchTheLossZero) {
  const Tensor value = model_.loss(source_.slice(0, 0, 0), mask_.slice(0, 0, 0), labels_.slice(0, 0, 0));
  value.backward();
  EXPECT_EQ(value.item(), 0);
}

TEST_P(T5Model, NamesAnOverflowOfHalfPrecisionAndItsCure) {
  model_.state_dict().at("decoder.block.1.layer.2.DenseReluDense.wo.weight").fill_(6e4);
  model_.state_dict().at("decoder.block.1.layer.2.layer_norm.weight").fill_(10);
  const auto generate_in = [&](DType precision) {
    const amp::Autocast autocast(precision);
    return t5::generate(model_, {{5, 6, 1}}, 2);
  };
  EXPECT_TRUE(throws([&] { generate_in(F16); }, {"overflowed fp16", "bf16"}));
  EXPECT_NO_THROW(generate_in(BF16));
}

TEST(T5Positions, FallIntoTheBucketsOfTransformers) {
  const StateDict expected = load_safetensors(kModels + "relu.safetensors");
  for (const bool bidirectional : {true, false}) {
    std::vector<int64_t> buckets;
    for (int64_t offset = -140; offset <= 140; ++offset)
      buckets.push_back(t5::position_bucket({}, offset, bidirectional));
    EXPECT_EQ(buckets,
              expected.at(bidirectional ? "encoder_buckets" : "decoder_buckets").to_vector<int64_t>());
  }
}

}  // namespace
}  // namespace lockstep::test
