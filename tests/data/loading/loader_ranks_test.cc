#include <lockstep/data/loading/order.h>

#include "data/loading/datasets.h"
#include "support/ranks.h"

namespace lockstep::test {
namespace {

using data::Batch;
using data::DataLoader;
using dist::ProcessGroup;

TEST(LoaderRanks, AnyWorldAndBatchSizeShareOutTheSameOrder) {
  for (const int64_t size : {1, 5, 12, 13}) {
    const Indices whole = detail::DataOrder{.size = size, .batch_size = size, .shuffle = true}.indices({});
    for_each_index({4, 4, 2}, [&](const Shape& choice) {
      detail::DataOrder order{.size = size,
                              .batch_size = choice[0] + 1,
                              .shuffle = true,
                              .drop_last = choice[2] == 1,
                              .world_size = static_cast<int>(choice[1]) + 1};
      Indices seen;
      int64_t batches = 0;
      for (detail::DataPosition at; order.batches_left(at) > 0; at = order.after(at), ++batches) {
        for (order.rank = 0; order.rank < order.world_size; ++order.rank) {
          for (const int64_t index : order.indices(at)) seen.push_back(index);
        }
      }
      const int64_t global = order.batch_size * order.world_size;
      EXPECT_EQ(batches, (order.drop_last ? size : size + global - 1) / global);
      EXPECT_EQ(seen, Indices(whole.begin(), whole.end() - (order.drop_last ? size % global : 0)));
    });
  }
}

TEST(LoaderRanks, AnEpochsLastSamplesAreSharedEvenlyAndNoRankGetsALoneOne) {
  const auto shares = [](int64_t size, int world_size) {
    detail::DataOrder order{.size = size, .batch_size = 4, .world_size = world_size};
    Indices counts;
    for (order.rank = 0; order.rank < world_size; ++order.rank)
      counts.push_back(std::ssize(order.indices({.taken = int64_t{4} * world_size})));
    return counts;
  };
  EXPECT_EQ(shares(13, 2), Indices({3, 2}));
  EXPECT_EQ(shares(11, 2), Indices({3, 0}));
  EXPECT_EQ(shares(9, 2), Indices({1, 0}));
  EXPECT_EQ(shares(17, 3), Indices({3, 2, 0}));
  EXPECT_EQ(shares(21, 3), Indices({3, 3, 3}));
}

TEST(LoaderRanks, OneSampleOnTwoRanksGivesAnEmptyBatchOfTheRightKind) {
  on_ranks(2, [](const ProcessGroup& group) {
    const auto widen = [](const std::vector<data::Sample>& samples) {
      return Tensors{samples.at(0)[0].unsqueeze(0), samples.at(0)[1].unsqueeze(0)};
    };
    const int64_t rows = group.rank() == 0 ? 1 : 0;
    for (const data::DataLoaderOptions& options :
         {data::DataLoaderOptions{.batch_size = 4}, {.num_workers = 1, .collate_fn = widen}}) {
      DataLoader loader(numbered(1), options);
      loader.shard(group);
      loader.to(device());
      EXPECT_EQ(loader.size(), 1);
      const auto batch = loader.begin();
      EXPECT_TRUE(detail::is_on_last_batch(loader));
      EXPECT_EQ(batch->size(), rows);
      EXPECT_TRUE(identical((*batch)[0], tensor({0}).slice(0, 0, rows)));
      EXPECT_TRUE(identical((*batch)[1], tensor({{0.0, 1.0}}).slice(0, 0, rows)));
      EXPECT_EQ((*batch)[1].device(), device());
    }
    DataLoader dropping(numbered(1), {.drop_last = true});
    EXPECT_TRUE(throws([&] { dropping.shard(group); }, {"drop_last leaves no batch", "2 ranks"}));
  });
}

TEST(LoaderRanks, AnUnshardedLoaderGivesEveryRankEverything) {
  on_ranks(2, [](const ProcessGroup& group) {
    DataLoader loader(numbered(3 + group.rank()), {.batch_size = 2, .sharded = false});
    loader.shard(group);
    EXPECT_EQ(one_loop(loader), range(0, 3 + group.rank()));
  });
}

TEST(LoaderRanks, LoadersThatDoNotFitTogetherAreAnErrorOnEveryRank) {
  on_ranks(2, [](const ProcessGroup& group) {
    const int rank = group.rank();
    EXPECT_TRUE(throws([&] { DataLoader(numbered(4), {.seed = rank}).shard(group); },
                       {"seed is 0 on rank 0 but 1 on rank 1"}));
    EXPECT_TRUE(throws([&] { DataLoader(numbered(4 + rank)).shard(group); }, {"data set size is 4"}));
    EXPECT_TRUE(
        throws([&] { DataLoader(numbered(4), {.batch_size = 1 + rank}).shard(group); }, {"batch_size"}));
  });
}

TEST(LoaderRanks, TenStepsOfTwoRanksTimesFourResumeOnFourRanksAtSample80) {
  const auto make = [](const ProcessGroup& group) {
    DataLoader loader(numbered(100), {.batch_size = 4, .shuffle = true, .num_workers = 1});
    loader.shard(group);
    return loader;
  };
  const auto file = [] { return shared_folder() + "/loader.safetensors"; };
  on_ranks(2, [&](const ProcessGroup& group) {
    DataLoader loader = make(group);
    for (int step = 0; step < 10; ++step) loader.next();
    if (group.rank() == 1) save_safetensors(loader.state_dict(), file());
  });
  on_ranks(4, [&](const ProcessGroup& group) {
    DataLoader alone = make(ProcessGroup());
    const Indices whole = one_loop(alone);
    DataLoader loader = make(group);
    loader.load_state_dict(load_safetensors(file()));
    Tensors gathered;
    for (const Batch& batch : loader) gathered.push_back(cat(group.all_gather(batch[0])));
    EXPECT_EQ(gathered.size(), 2);
    EXPECT_EQ(cat(gathered).to_vector<int64_t>(), Indices(whole.begin() + 80, whole.end()));
  });
}

}  // namespace
}  // namespace lockstep::test
