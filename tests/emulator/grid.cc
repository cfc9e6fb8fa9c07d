#include "emulator/grid.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>
#include <optional>

#include "emulator/access_checks.h"
#include "emulator/counting.h"
#include "emulator/fibers.h"
#include "emulator/memory.h"
#include "emulator/program.h"
#include "emulator/report.h"
#include "emulator/settings.h"
#include "emulator/state.h"

namespace emulator {

constinit Position position;
constinit unsigned current_thread = 0;
constinit thread_local bool in_kernel_code = false;

namespace {

// The order in which to visit 0 to size - 1.
class Sequence {
 public:
  void reset(uint64_t size) {
    size_ = size;
    order_ = settings().order;
    if (order_ != Order::kShuffled) return;
    shuffled_.resize(size);
    std::iota(shuffled_.begin(), shuffled_.end(), uint64_t{0});
    std::ranges::shuffle(shuffled_, random_engine());
  }

  uint64_t size() const { return size_; }
  uint64_t operator[](uint64_t step) const {
    if (order_ == Order::kForward) return step;
    return order_ == Order::kReverse ? size_ - 1 - step : shuffled_[step];
  }

 private:
  uint64_t size_ = 0;
  Order order_ = Order::kForward;
  std::vector<uint64_t> shuffled_;
};

uint3 coordinates(uint64_t index, dim3 size) {
  if (index < size.x) return {static_cast<unsigned>(index), 0, 0};
  return {static_cast<unsigned>(index % size.x), static_cast<unsigned>(index / size.x % size.y),
          static_cast<unsigned>(index / size.x / size.y)};
}

unsigned source_lane(Shuffle kind, unsigned lane, unsigned operand, unsigned width) {
  const unsigned first = lane & ~(width - 1);
  switch (kind) {
    case Shuffle::kIndex:
      return first + operand % width;
    case Shuffle::kUp:
      return operand <= lane - first ? lane - operand : lane;
    case Shuffle::kDown:
      return operand < first + width - lane ? lane + operand : lane;
    case Shuffle::kXor:
      return (lane ^ operand) < first + width ? lane ^ operand : lane;
  }
  return lane;
}

// A thread keeps a fiber only while it waits. One fiber therefore runs a whole launch that has no barrier
// or shuffle, at the cost of a call per thread.
class Scheduler {
 public:
  Scheduler() { poison_shared_memory(); }

  void run(const Launch& launch, std::optional<uint64_t> only_block = {}) {
    only_block_ = only_block;
    launch_ = &launch;
    host_ = &current_fiber();
    position.grid_size = launch.grid;
    position.block_size = launch.block;
    blocks_.reset(uint64_t{launch.grid.x} * launch.grid.y * launch.grid.z);
    order_.reset(uint64_t{launch.block.x} * launch.block.y * launch.block.z);
    blocks_started_ = 0;
    if (checked_build) check_launch_begins(launch);
    begin_block();
    resume(new_fiber(work));
  }

  void barrier(int line) {
    if (at_barrier_ > 0 && line != barrier_line_) {
      fail_in_kernel(concat("divergent barrier: this thread is at the __syncthreads on line ", line,
                            ", and others at the one on line ", barrier_line_));
    }
    barrier_line_ = line;
    threads_[current_thread].fiber = &current_fiber();
    if (++at_barrier_ == order_.size()) {
      at_barrier_ = 0;
      passed_barrier_ = true;
      if (checked_build) check_barrier_passed();
      for (uint64_t step = order_.size(); step-- > 0;) ready_[ready_count_++] = order_[step];
    }
    resume(next_fiber());
  }

  uint64_t shuffle(Shuffle kind, unsigned mask, uint64_t value, unsigned operand, unsigned width) {
    const unsigned lane = current_thread % kWarpSize;
    const unsigned first = current_thread - lane;
    if (!std::has_single_bit(width) || width > kWarpSize) fail_in_kernel(concat("shuffle of width ", width));
    if ((mask >> lane & 1) == 0) fail_in_kernel("a shuffle's mask leaves out the calling lane");
    // The last warp of a block may be short.
    if (order_.size() - first < kWarpSize) mask &= (1U << (order_.size() - first)) - 1;

    Thread& self = threads_[current_thread];
    self = {.fiber = &current_fiber(),
            .kind = kind,
            .mask = mask,
            .source = source_lane(kind, lane, operand, width),
            .offered = value};
    unsigned& arrived = at_shuffle_[first / kWarpSize];
    arrived |= 1U << lane;
    if ((arrived & mask) == mask) {
      arrived &= ~mask;
      exchange(first, self);
    } else {
      resume(next_fiber());
    }
    return self.received;
  }

  KernelAddress kernel() const { return launch_->kernel; }

 private:
  struct Thread {
    Fiber* fiber = nullptr;
    Shuffle kind = Shuffle::kIndex;
    unsigned mask = 0;
    unsigned source = 0;
    uint64_t offered = 0;
    uint64_t received = 0;
  };

  static void poison_shared_memory() {
    for (const auto variable : shared_variables()) std::memset(variable.data(), kPoison, variable.size());
  }

  static Fiber& work() { return immortal<Scheduler>().run_threads(); }

  Fiber& run_threads() {
    while (true) {
      while (ready_count_ == 0 && started_ < order_.size()) {
        enter(order_[started_++]);
        in_kernel_code = true;
        launch_->run_thread(launch_->closure.data());
        in_kernel_code = false;
        ++finished_;
      }
      if (finished_ < order_.size()) return next_fiber();
      // Threads cannot share anything without a barrier, so the other blocks are spared this cost.
      if (passed_barrier_) poison_shared_memory();
      if (only_block_ || blocks_started_ == blocks_.size()) return *host_;
      begin_block();
    }
  }

  void begin_block() {
    position.block = coordinates(only_block_.value_or(blocks_[blocks_started_++]), launch_->grid);
    started_ = finished_ = 0;
    passed_barrier_ = false;
    if (checked_build) check_block_begins();
  }

  void enter(uint64_t thread) {
    current_thread = static_cast<unsigned>(thread);
    position.thread = coordinates(thread, launch_->block);
  }

  // The thread woken last goes first, so one warp runs as far ahead of the others as it can.
  Fiber& next_fiber() {
    if (ready_count_ > 0) {
      enter(ready_[--ready_count_]);
      return *threads_[current_thread].fiber;
    }
    if (started_ < order_.size()) return new_fiber(work);
    fail_in_kernel(concat("divergent barrier or shuffle: of ", order_.size(), " threads, ", finished_,
                          " have returned, ", at_barrier_, " wait at a __syncthreads and ",
                          order_.size() - finished_ - at_barrier_, " in a shuffle"));
  }

  void exchange(unsigned first, const Thread& last) {
    for (unsigned lanes = last.mask; lanes != 0; lanes &= lanes - 1) {
      const unsigned index = first + std::countr_zero(lanes);
      Thread& thread = threads_[index];
      if (thread.mask != last.mask || thread.kind != last.kind) {
        fail_in_kernel("the lanes of a shuffle differ in their mask or in the intrinsic they call");
      }
      // Reading a lane that takes no part is allowed, but the value is undefined.
      const bool takes_part = (last.mask >> thread.source & 1) != 0;
      thread.received = takes_part ? threads_[first + thread.source].offered : ~uint64_t{0};
      if (&thread != &last) ready_[ready_count_++] = index;
    }
  }

  const Launch* launch_ = nullptr;
  Fiber* host_ = nullptr;
  std::optional<uint64_t> only_block_;
  Sequence blocks_;
  Sequence order_;
  uint64_t blocks_started_ = 0;
  unsigned started_ = 0;
  unsigned finished_ = 0;
  unsigned at_barrier_ = 0;
  int barrier_line_ = 0;
  bool passed_barrier_ = false;
  std::array<Thread, kMaxBlockSize> threads_;
  std::array<unsigned, kMaxBlockSize / kWarpSize> at_shuffle_{};
  std::array<uint64_t, kMaxBlockSize> ready_{};
  unsigned ready_count_ = 0;
};

}  // namespace

void run_grid(const Launch& launch) {
  if (mode == Mode::kCompute) return immortal<Scheduler>().run(launch);
  const auto volume = [](dim3 size) { return int64_t{size.x} * size.y * size.z; };
  sample_kernel(launch.kernel, volume(launch.grid), volume(launch.block),
                [&](int64_t block) { immortal<Scheduler>().run(launch, block); });
}

void barrier(int line) {
  const OutsideKernelCode outside;
  immortal<Scheduler>().barrier(line);
}

uint64_t shuffle(Shuffle kind, unsigned mask, uint64_t value, unsigned operand, unsigned width) {
  const OutsideKernelCode outside;
  return immortal<Scheduler>().shuffle(kind, mask, value, operand, width);
}

void fail_in_kernel(const std::string& problem) {
  in_kernel_code = false;
  fail(concat(problem, "\n  in kernel ", kernel_name(immortal<Scheduler>().kernel()), ", block ",
              to_string(position.block), ", thread ", to_string(position.thread)));
}

std::string to_string(dim3 size) { return concat('(', size.x, ", ", size.y, ", ", size.z, ')'); }

}  // namespace emulator
