#include "hub/folders.h"

namespace lockstep::test {
namespace {

using Rows = std::vector<std::vector<int64_t>>;

/// The token after n is n + 1, of ten.
Tensor counting(const Tensor& ids, const Tensor& /*mask*/, hub::DynamicCache& /*cache*/) {
  return roll(one_hot(ids.select(1, -1), 10), 1, 1).to(F32);
}

/// How often each token comes in 2,000 draws from the probabilities 0.1, 0.5, 0 and 0.4.
Tensor drawn_shares(hub::GenerationConfig config) {
  config.max_new_tokens = 1;
  config.do_sample = true;
  const auto fixed = [](const Tensor& ids, const Tensor&, hub::DynamicCache&) {
    return log(vec({0.1, 0.5, 0, 0.4}, F32)).expand({ids.size(0), 4});
  };
  Values shares(4);
  for (const auto& row : hub::generate(fixed, Rows(2000, {0}), device(), config))
    shares[row[0]] += 1.0 / 2000;
  return tensor(shares);
}

TEST(Generate, EachRowStopsAtItsOwnEnd) {
  const Rows prompts = {{1}, {0, 0, 0, 0, 5}, {7, 3}, {0, 0, 0, 0, 0, 0, 0}};
  EXPECT_EQ(hub::generate(counting, prompts, device(),
                          {.max_new_tokens = 3, .max_length = 7, .eos_token_id = {3, 9}}),
            (Rows{{2, 3}, {6, 7}, {4, 5, 6}, {}}));
}

TEST(Generate, SamplesAsTheOptionsSay) {
  constexpr double kFourDeviations = 0.045;
  EXPECT_TRUE(near(drawn_shares({.seed = 1}), {0.1, 0.5, 0, 0.4}, kFourDeviations));
  EXPECT_TRUE(near(drawn_shares({.temperature = 0.5, .seed = 1}), {1 / 42.0, 25 / 42.0, 0, 16 / 42.0},
                   kFourDeviations));
  EXPECT_TRUE(near(drawn_shares({.top_k = 2, .seed = 1}), {0, 5 / 9.0, 0, 4 / 9.0}, kFourDeviations));
  EXPECT_TRUE(near(drawn_shares({.top_p = 0.6, .seed = 1}), {0, 5 / 9.0, 0, 4 / 9.0}, kFourDeviations));
  // Of the two that top_k leaves, the first has 5/9.
  EXPECT_TRUE(near(drawn_shares({.top_k = 2, .top_p = 0.55, .seed = 1}), {0, 1, 0, 0}));
  EXPECT_TRUE(near(drawn_shares({.temperature = 1e-30, .seed = 1}), {0, 1, 0, 0}));
  EXPECT_TRUE(identical(drawn_shares({.seed = 2}), drawn_shares({.seed = 2})));
  EXPECT_FALSE(identical(drawn_shares({.seed = 2}), drawn_shares({.seed = 3})));
}

TEST(Generate, RefusesBadOptionsAndLogits) {
  EXPECT_TRUE(throws([] { hub::generate(counting, {{1}, {}}, device()); }, {"prompt 1"}));
  EXPECT_TRUE(throws([] { drawn_shares({.temperature = 0}); }, {"temperature"}));
  EXPECT_TRUE(throws([] { drawn_shares({.top_p = 0}); }, {"top_p"}));
  const auto broken = [](const Tensor&, const Tensor&, hub::DynamicCache&) {
    return vec({1, kNan}, F32).view({1, 2});
  };
  for (const bool samples : {false, true})
    EXPECT_TRUE(
        throws([&] { hub::generate(broken, {{1}}, device(), {.do_sample = samples}); }, {"not finite"}));
}

TEST(Generate, TheFoldersOwnEndTokensComeFirst) {
  const std::filesystem::path folder = fresh_copy(hub_reference("gpt2"));
  patch_json(folder / "generation_config.json", R"({"eos_token_id": [4, 5]})");
  EXPECT_EQ(hub::read_eos_token_id(folder), (std::vector<int64_t>{4, 5}));
  remove(folder / "generation_config.json");
  EXPECT_EQ(hub::read_eos_token_id(folder), std::vector<int64_t>{256});
}

TEST(DynamicCache, GivesAllThatWasAdded) {
  hub::DynamicCache cache;
  const Tensor keys = sample({2, 1, 9, 3}, F32);
  for (int64_t first = 0, last = 2; last <= 9; first = last++) {
    const auto [k, v] = cache.update(keys.slice(2, first, last), -keys.slice(2, first, last), 1);
    EXPECT_TRUE(identical(k, keys.slice(2, 0, last)) && identical(v, -keys.slice(2, 0, last)));
  }
  EXPECT_EQ(cache.get_seq_length(1), 9);
  EXPECT_EQ(cache.get_seq_length(), 0);
  EXPECT_TRUE(throws([&] { cache.update(keys.slice(0, 1), keys.slice(0, 1), 1); }, {"[1, 1, 9, 3]"}));
}

}  // namespace
}  // namespace lockstep::test
