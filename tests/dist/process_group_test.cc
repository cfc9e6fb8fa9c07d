#include <cstring>
#include <fstream>

#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/dist/transport/group.h>

#include "support/ranks.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

using dist::ProcessGroup;
using dist::ReduceOp;

/// Starting the processes costs more than the calls, so each test checks many.
class Collectives : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, Collectives, testing::Values(1, 2, 3), testing::PrintToStringParamName());

TEST_P(Collectives, AllReduceCombinesEveryDTypeAndLayout) {
  on_ranks(GetParam(), [](const ProcessGroup& group) {
    const double n = group.world_size();
    const double r = group.rank();
    const auto reduced = [&](const Tensor& x, ReduceOp op) {
      group.all_reduce(x, op);
      return x;
    };
    for (const DType dtype : kAllTypes) {
      if (dtype == Bool) continue;
      SCOPED_TRACE(dtype);
      const Values mine{r, 5 - r, 2};
      const double total = n * (n - 1) / 2;
      EXPECT_TRUE(equals(reduced(vec(mine, dtype), ReduceOp::Sum), {total, 5 * n - total, 2 * n}));
      EXPECT_TRUE(equals(reduced(strided(vec(mine, dtype)), ReduceOp::Min), {0, 6 - n, 2}));
      EXPECT_TRUE(equals(reduced(misaligned(vec(mine, dtype)), ReduceOp::Max), {n - 1, 5, 2}));
      if (is_floating_point(dtype)) {
        EXPECT_TRUE(equals(reduced(vec(mine, dtype), ReduceOp::Avg), {total / n, 5 - total / n, 2}));
      }
    }
    const Values flags{r == n - 1 ? 1.0 : 0.0, 1, 0};
    EXPECT_TRUE(equals(reduced(vec(flags, Bool), ReduceOp::Sum), {1, 1, 0}));
    EXPECT_TRUE(equals(reduced(vec(flags, Bool), ReduceOp::Min), {n == 1 ? 1.0 : 0.0, 1, 0}));
    EXPECT_TRUE(equals(reduced(vec({60000}, F16), ReduceOp::Avg), {60000}));
    EXPECT_TRUE(equals(reduced(transposed(counting({2, 2})), ReduceOp::Sum), {0, n, 2 * n, 3 * n}));
    EXPECT_TRUE(equals(reduced(full({}, 2.0, on_device()), ReduceOp::Sum), {2 * n}));
    EXPECT_EQ(reduced(zeros({0, 3}, on_device()), ReduceOp::Sum).shape(), Shape({0, 3}));
  });
}

TEST_P(Collectives, BroadcastGivesEveryRankTheSourcesData) {
  on_ranks(GetParam(), [](const ProcessGroup& group) {
    for (int src = 0; src < group.world_size(); ++src) {
      const double mine = group.rank() == src ? 1 : 0;
      for (const DType dtype : kAllTypes) {
        for (const Tensor& x : {vec({mine, 1 - mine}, dtype), strided(vec({mine, 1 - mine}, dtype))}) {
          group.broadcast(x, src);
          EXPECT_TRUE(equals(x, {1, 0})) << dtype << " from " << src;
        }
      }
      const auto text = [](int rank) { return std::string(rank + 2, '\0') + "end"; };
      EXPECT_EQ(group.broadcast_bytes(text(group.rank()), src), text(src));
      EXPECT_EQ(group.broadcast_bytes(group.rank() == src ? "" : "ignored", src), "");
    }
    group.broadcast(zeros({0}, on_device()));
  });
}

TEST_P(Collectives, AllGatherTakesRaggedEmptyAndScalarTensors) {
  on_ranks(GetParam(), [](const ProcessGroup& group) {
    for (const DType dtype : kAllTypes) {
      const auto rows_of = [&](int rank) { return (counting({rank, 2}) * (rank + 1)).to(dtype); };
      const Tensors parts = group.all_gather(transposed(rows_of(group.rank())));
      ASSERT_EQ(std::ssize(parts), group.world_size());
      for (int rank = 0; rank < group.world_size(); ++rank)
        EXPECT_TRUE(identical(parts[rank], rows_of(rank)));
    }
    const Tensors scalars = group.all_gather(full({}, group.rank(), on_device(I64)));
    for (int rank = 0; rank < group.world_size(); ++rank) {
      EXPECT_TRUE(identical(scalars[rank], full({}, rank, on_device(I64))));
      EXPECT_EQ(scalars[rank].device(), device());
    }
    for (const Tensor& part : group.all_gather(zeros({2, 0}, on_device())))
      EXPECT_EQ(part.shape(), Shape({2, 0}));
  });
}

TEST_P(Collectives, ReduceScatterGivesEachRankItsRows) {
  on_ranks(GetParam(), [](const ProcessGroup& group) {
    const int n = group.world_size();
    const int r = group.rank();
    for (const DType dtype : {I32, F16, BF16, F32, F64}) {
      const Tensor x = strided(counting({2 * n, 2}, dtype) + r);
      const Tensor rows = counting({2 * n, 2}, dtype).slice(0, 2 * r, 2 * r + 2);
      EXPECT_TRUE(identical(group.reduce_scatter(x), rows * n + n * (n - 1) / 2));
      EXPECT_TRUE(identical(group.reduce_scatter(x, ReduceOp::Max), rows + (n - 1)));
      if (dtype != I32) {
        EXPECT_TRUE(identical(group.reduce_scatter(x, ReduceOp::Avg), rows + (n - 1) / 2.0));
      }
      EXPECT_TRUE(identical(x, counting({2 * n, 2}, dtype) + r));
    }
    EXPECT_TRUE(identical(group.reduce_scatter(full({n}, r == 0, on_device(Bool))), vec({1}, Bool)));
    EXPECT_EQ(group.reduce_scatter(zeros({0, 2}, on_device())).shape(), Shape({0, 2}));
  });
}

TEST_P(Collectives, AnArgumentThatIsBadOnEveryRankIsAPlainError) {
  on_ranks(GetParam(), [](const ProcessGroup& group) {
    const Tensor w = leaf({1, 2, 3, 4, 5, 6});
    EXPECT_TRUE(throws([&] { group.all_reduce(w); }, {"^all_reduce", "requires a gradient"}));
    EXPECT_TRUE(throws([&] { group.broadcast(w.slice(0, 1)); }, {"^broadcast", "requires a gradient"}));
    EXPECT_TRUE(throws([&] { group.all_gather(w); }, {"^all_gather", "detach()"}));
    EXPECT_TRUE(throws([&] { group.reduce_scatter(w); }, {"^reduce_scatter", "detach()"}));
    EXPECT_TRUE(throws([&] { group.all_reduce({}); }, {"^all_reduce", "undefined"}));
    EXPECT_TRUE(throws([&] { group.all_reduce(vec({1}).expand({2})); }, {"^all_reduce", "expanded"}));
    EXPECT_TRUE(throws([&] { group.all_reduce(vec({1}, I64), ReduceOp::Avg); }, {"^all_reduce", "i64"}));
    EXPECT_TRUE(throws([&] { group.broadcast(vec({1}), 3); }, {"^broadcast", "src is 3"}));
    EXPECT_TRUE(throws([&] { group.broadcast_bytes("", -1); }, {"^broadcast_bytes", "src is -1"}));
    EXPECT_TRUE(throws([&] { group.reduce_scatter(vec({1})[0]); }, {"^reduce_scatter", "equal parts"}));
    EXPECT_TRUE(throws([&] { group.barrier(dist::Seconds(kNan)); }, {"^barrier", "timeout"}));

    const Tensor loss = (w * w).sum();
    {
      const NoGrad no_grad;
      group.all_reduce(w, ReduceOp::Max);
    }
    EXPECT_TRUE(throws([&] { loss.backward(); }));
    const Tensor x = vec({1, 2, 3, 4, 5, 6});
    const Tensor product = (w * x).sum();
    group.broadcast(x);
    EXPECT_TRUE(throws([&] { product.backward(); }));
  });
}

TEST(ProcessGroup, CopiesShareTheConnectionAndItsByteCount) {
  on_processes(2, [](int rank) {
    ProcessGroup copy;
    {
      const ProcessGroup group = dist::init_process_group();
      copy = group;
      group.all_reduce(zeros({5}, on_device()));
    }
    copy.broadcast(zeros({3}, on_device(F64)));
    EXPECT_EQ(copy.bytes_communicated(), 5 * 4 + 3 * 8);
    for (const size_t size : {7, 100'000}) {  // a short text travels another way than a long one
      const int64_t before = copy.bytes_communicated();
      copy.broadcast_bytes(rank == 0 ? std::string(size, 'x') : "");
      EXPECT_EQ(copy.bytes_communicated() - before, size);
    }
    EXPECT_EQ(copy.rank(), rank);
    EXPECT_EQ(copy.local_rank(), rank);
  });
}

/// `action` throws a `MismatchError` with all the `parts`.
Verdict mismatches(const std::function<void()>& action, const std::vector<std::string>& parts) {
  try {
    action();
  } catch (const dist::MismatchError& error) {
    return throws([&] { throw error; }, parts);
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

TEST(ProcessGroup, DifferentCallsAreAnErrorOnEveryRankThatQuotesEach) {
  on_ranks(3, [](const ProcessGroup& group) {
    const bool odd = group.rank() == 1;
    const Tensor x = vec({1, 2, 3});
    const Tensor w = leaf({1, 1, 1});
    const Tensor loss = (w * x).sum();
    EXPECT_TRUE(mismatches([&] { odd ? group.barrier() : group.all_reduce(x); },
                           {"ranks 0 and 2 called all_reduce(sum) of f32 [3]", "rank 1 called barrier"}));
    EXPECT_TRUE(mismatches([&] { group.all_reduce(odd ? x.slice(0, 1) : x); }, {"f32 [3]", "f32 [2]"}));
    EXPECT_TRUE(mismatches([&] { group.all_reduce(odd ? x.to(I32) : x); }, {"f32 [3]", "i32 [3]"}));
    EXPECT_TRUE(
        mismatches([&] { group.all_reduce(x, odd ? ReduceOp::Max : ReduceOp::Sum); }, {"(sum)", "(max)"}));
    EXPECT_TRUE(mismatches([&] { group.broadcast(x, group.rank()); }, {"src=0", "src=1", "src=2"}));
    EXPECT_TRUE(mismatches([&] { group.broadcast_bytes("a", odd ? 1 : 0); }, {"src=0", "src=1"}));
    EXPECT_TRUE(mismatches([&] { group.all_gather(x.view({odd ? 3 : 1, -1})); }, {"[*, 3]", "[*, 1]"}));
    EXPECT_TRUE(
        mismatches([&] { group.reduce_scatter(odd ? x.slice(0, 1) : x); }, {"rank 1", "3 equal parts"}));
    EXPECT_TRUE(mismatches([&] { group.all_reduce(odd ? w : x); }, {"rank 1", "requires a gradient"}));
    EXPECT_TRUE(mismatches([&] { group.all_gather(odd ? Tensor() : x); }, {"rank 1", "undefined"}));
    if (device().is_cuda()) {
      EXPECT_TRUE(mismatches([&] { group.all_reduce(odd ? x.to("cpu") : x); }, {"on cpu", "on cuda"}));
    }

    // Nothing was written, and the group still works.
    loss.backward();
    EXPECT_EQ(group.bytes_communicated(), 0);
    group.all_reduce(x);
    EXPECT_TRUE(equals(x, {3, 6, 9}));

    if (device().is_cuda()) {
      const Device another = Device::cuda(device().index() == 0 ? 1 : 0);
      EXPECT_TRUE(mismatches([&] { group.all_reduce(odd ? zeros({3}, {.device = another}) : x); },
                             {"rank 1", "one GPU per process"}));
    }
  });
}

/// These use CPU tensors whatever the device under test, and so run only once.
class OverGloo : public testing::Test {
 protected:
  void SetUp() override {
    if (device().is_cuda()) GTEST_SKIP() << "Gloo carries only CPU tensors";
  }
};
class LargeTensors : public OverGloo, public testing::WithParamInterface<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, LargeTensors, testing::Values(2, 3, 5), testing::PrintToStringParamName());

bool same_bits(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() && std::memcmp(detail::data(a), detail::data(b), detail::byte_size(a)) == 0;
}

TEST_P(LargeTensors, AreSummedWithTheSameBitsThroughSharedMemoryOrIfOneRankRefusesIt) {
  on_ranks(GetParam(), [](const ProcessGroup& sharing) {
    const auto shared_blocks = [] {
      std::ifstream maps("/proc/self/maps");
      int count = 0;
      for (std::string line; std::getline(maps, line);)
        count += line.find("memfd:lockstep") != line.npos ? 1 : 0;
      return count;
    };
    const Tensor x = randn({5'000'003});
    sharing.all_reduce(x.clone());
    EXPECT_EQ(shared_blocks(), sharing.world_size());
    if (sharing.rank() == 1) setenv("LOCKSTEP_NO_SHARED_MEMORY", "1", 1);
    const ProcessGroup over_tcp = dist::init_process_group();
    const Tensor own = x * (1.1 + sharing.rank());
    const Tensor copy = own.clone();
    sharing.all_reduce(own);
    over_tcp.all_reduce(copy);
    EXPECT_TRUE(same_bits(own, copy));
    EXPECT_EQ(shared_blocks(), sharing.world_size());
  });
}

TEST_P(LargeTensors, TravelInSegmentsAndAreSummedInRankOrder) {
  on_ranks(GetParam(), [](const ProcessGroup& group) {
    const int n = group.world_size();
    const int64_t count = n * int64_t{600'011};
    const Tensor noise = randn({count});
    const auto of_rank = [&](int rank) { return noise * (1.1 + rank); };
    Tensor sum = of_rank(0);
    for (int rank = 1; rank < n; ++rank) sum = sum + of_rank(rank);

    const Tensor x = of_rank(group.rank());
    EXPECT_TRUE(same_bits(group.reduce_scatter(x), sum.view({n, -1})[group.rank()]));
    EXPECT_TRUE(same_bits(group.all_gather(x)[n - 1], of_rank(n - 1)));
    const Tensor y = x.clone();
    group.broadcast(y, 1);
    EXPECT_TRUE(same_bits(y, of_rank(1)));

    // In uneven buckets, which are all started before the first is waited for.
    int64_t begin = 0;
    for (const int64_t end : {int64_t{1}, int64_t{18}, int64_t{1000}, count}) {
      group.impl().start_all_reduce(x.slice(0, begin, end));
      begin = end;
    }
    group.impl().join();
    EXPECT_TRUE(same_bits(x, sum));
  });
}

TEST_F(OverGloo, SixteenBitSumsRoundOnceIntegersWrapAndNanSpreads) {
  on_ranks(3, [](const ProcessGroup& group) {
    const int n = group.world_size();
    // Added one at a time, each 1 would be rounded away.
    for (const auto& [dtype, large] : {std::pair{F16, 2048.0}, {BF16, 256.0}}) {
      const Tensor x = full({3000}, group.rank() == 0 ? large : 1.0, {.dtype = dtype});
      group.all_reduce(x);
      EXPECT_TRUE(identical(x, full({3000}, large + n - 1).to(dtype)));
    }
    const Tensor wide = full({1}, INT64_MAX, {.dtype = I64});
    group.all_reduce(wide);
    EXPECT_EQ(wide.item<int64_t>(), static_cast<int64_t>(uint64_t{INT64_MAX} * n));
    for (const ReduceOp op : {ReduceOp::Min, ReduceOp::Max}) {
      const Tensor x = zeros({n});
      x[group.rank()].fill_(kNan);
      group.all_reduce(x, op);
      EXPECT_TRUE(equals(x, Values(n, kNan)));
    }
  });
}

TEST_F(OverGloo, AgreeCarriesPayloadsLargerThanASocketsBuffer) {
  on_ranks(3, [](const ProcessGroup& group) {
    const auto payload = [](int rank) { return std::string(rank == 1 ? 12 << 20 : rank, "abcde"[rank]); };
    const detail::Answers answers = group.impl().agree("a test", payload(group.rank()));
    for (int rank = 0; rank < group.world_size(); ++rank)
      EXPECT_TRUE(payload_of(answers, rank) == payload(rank));
    const std::string too_large(group.rank() == 1 ? 64 << 20 : 0, 'x');
    EXPECT_TRUE(
        mismatches([&] { group.impl().agree("a test", too_large); }, {"rank 1 called a test with more"}));
  });
}

}  // namespace
}  // namespace lockstep::test
