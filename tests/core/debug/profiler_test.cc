#include <algorithm>
#include <fstream>
#include <thread>

#include <nlohmann/json.hpp>

#include "support/ranks.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

using Calls = std::map<std::string, int64_t>;

Calls calls_of(const Profiler& profiler) {
  Calls calls;
  for (const OpProfile& op : profiler.ops()) calls[op.name] = op.calls;
  return calls;
}

nlohmann::json trace_of(const Profiler& profiler) {
  const std::string path = shared_folder() + "/trace.json";
  profiler.save_trace(path);
  return nlohmann::json::parse(std::ifstream(path));
}

TEST(MemoryStats, ThePeakStartsAgainFromWhatIsLive) {
  constexpr int64_t kBytes = 1 << 16;
  const auto make = [](int64_t bytes) { return zeros(bytes / 8, on_device(F64)); };
  const int64_t before = memory_stats(device()).live_bytes;
  const Tensor kept = make(kBytes);
  make(4 * kBytes);
  EXPECT_GE(memory_stats(device()).peak_bytes, before + 5 * kBytes);
  reset_peak_memory_stats(device());
  EXPECT_EQ(memory_stats(device()).peak_bytes, before + kBytes);
  make(2 * kBytes);
  EXPECT_EQ(memory_stats(device()).peak_bytes, before + 3 * kBytes);
  EXPECT_EQ(memory_stats(device()).live_bytes, before + kBytes);
}

TEST(Profiler, CountsForwardBackwardAndStepByName) {
  const Tensor w = sample({3, 4}, F32).requires_grad_();
  const Tensor x = sample({2, 4}, F32);
  const Tensor seed = sample({2, 3}, F32);
  optim::SGD optimizer({w});
  const Profiler profiler;
  for (int i = 0; i < 2; ++i) {
    checkpoint([](In h) { return tanh(h); }, linear(x, w)).backward({.gradient = seed});
    optimizer.step();
  }
  EXPECT_EQ(calls_of(profiler), (Calls{{"linear", 2},
                                       {"tanh", 2},
                                       {"tanh recomputed", 2},
                                       {"tanh backward", 2},
                                       {"linear backward", 2},
                                       {"step", 6}}));
  const std::vector<OpProfile> ops = profiler.ops();
  EXPECT_TRUE(std::ranges::is_sorted(
      ops, std::greater(), [](const OpProfile& op) { return std::max(op.host_seconds, op.device_seconds); }));
  for (const OpProfile& op : ops) {
    EXPECT_GT(op.host_seconds, 0) << op.name;
    EXPECT_NE(profiler.table().find("\n" + op.name + " "), std::string::npos) << op.name;
  }
  EXPECT_NE(profiler.table().find("\ntotal                  16 "), std::string::npos) << profiler.table();
}

TEST(Profiler, SeesOnlyItsOwnThreadUntilItStops) {
  const Tensor x = vec({1});
  Profiler profiler;
  exp(x);
  std::thread([&] {
    const Profiler own;
    sin(x);
    EXPECT_EQ(calls_of(own), (Calls{{"sin", 1}}));
  }).join();
  EXPECT_TRUE(throws([] { const Profiler second; }, {"^Profiler", "stop()"}));
  exp(x);
  profiler.stop();
  const Profiler next;
  cos(x);
  profiler.stop();
  cos(x);
  EXPECT_EQ(calls_of(profiler), (Calls{{"exp", 2}}));
  EXPECT_EQ(calls_of(next), (Calls{{"cos", 2}}));
}

TEST(Profiler, TheTraceNestsKernelsInRangesAndHasATrackForTheGpu) {
  const Tensor x = vec({1});
  const std::string name = "a \"quoted\\\" näme\n";
  const Profiler profiler;
  {
    const ProfilerRange range(name);
    exp(x);
  }
  const nlohmann::json trace = trace_of(profiler);
  std::vector<std::string> tracks;
  std::vector<nlohmann::json> spans;
  for (const nlohmann::json& event : trace.at("traceEvents"))
    event.at("ph") == "M" ? tracks.push_back(event.at("args").at("name")) : spans.push_back(event);
  ASSERT_EQ(spans.size(), device().is_cuda() ? 3U : 2U);
  EXPECT_EQ(spans[0].at("name"), "exp");
  EXPECT_EQ(spans[1].at("name"), name);
  const auto end = [](const nlohmann::json& span) {
    return span.at("ts").get<double>() + span.at("dur").get<double>();
  };
  EXPECT_LE(spans[1].at("ts"), spans[0].at("ts"));
  EXPECT_GE(end(spans[1]) + 0.01, end(spans[0]));  // times are rounded
  EXPECT_EQ(tracks.size(), spans.size() - 1);
  if (device().is_cpu()) return;
  EXPECT_EQ(tracks.back(), "cuda:0");
  EXPECT_EQ(spans[2].at("name"), "exp");
  EXPECT_NE(spans[2].at("tid"), spans[0].at("tid"));
}

TEST(Profiler, ALongRunKeepsItsTableAndSaysWhatTheTraceLacks) {
  const Tensor x = vec({1});
  const Profiler profiler({.max_trace_events = 10});
  for (int i = 0; i < 1100; ++i) exp(x);
  EXPECT_EQ(calls_of(profiler), (Calls{{"exp", 1100}}));
  const nlohmann::json trace = trace_of(profiler);
  EXPECT_EQ(trace.at("traceEvents").size(), 11U);
  EXPECT_EQ(trace.at("eventsLeftOut"), (device().is_cuda() ? 2200 : 1100) - 10);
  EXPECT_NE(profiler.table().find("max_trace_events"), std::string::npos);
}

TEST(Profiler, ARangeMayStartBeforeItOrOutliveIt) {
  auto early = std::make_unique<ProfilerRange>("early");
  Profiler first;
  auto late = std::make_unique<ProfilerRange>("late");
  early.reset();
  first.stop();
  const Profiler second;
  const ProfilerRange open("open");
  late.reset();
  EXPECT_EQ(trace_of(first).at("traceEvents").back().at("name"), "late");
  EXPECT_EQ(trace_of(second).at("traceEvents").size(), 1U);
}

TEST(Profiler, GoesOnAfterAnErrorInABackward) {
  const Tensor x = leaf({1});
  const Tensor y = custom_op(
      "broken", {x}, [](const Tensors& inputs) { return inputs[0]; },
      [](const BackwardContext&) { return Tensors{}; });
  const Profiler profiler;
  EXPECT_TRUE(throws([&] { y.backward({.gradient = x.detach()}); }, {"^broken"}));
  exp(x);
  EXPECT_EQ(calls_of(profiler), (Calls{{"exp", 1}}));
}

TEST(Profiler, RefusesABadLimitAndABadPath) {
  EXPECT_TRUE(throws([] { const Profiler profiler({.max_trace_events = -1}); }, {"max_trace_events"}));
  const Profiler profiler;
  EXPECT_TRUE(throws([&] { profiler.save_trace(shared_folder() + "/missing/trace.json"); },
                     {"^save_trace", "missing"}));
}

}  // namespace
}  // namespace lockstep::test
