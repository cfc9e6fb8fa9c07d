#include <algorithm>

#include <lockstep/core/tensor/map.h>
#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/dist/control/rendezvous.h>
#include <lockstep/dist/control/topology.h>
#include <lockstep/dist/transport/cpu_transport.h>
#include <lockstep/dist/transport/group.h>
#include <lockstep/kernels/runtime/config.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {
namespace {

/// Of one rank's action and payload together.
constexpr size_t kLargestCall = 64 << 20;

class SoloTransport final : public Transport {
 public:
  void all_reduce(const Tensor& /*tensor*/, dist::ReduceOp /*op*/) override {}
  void broadcast(const Tensor& /*tensor*/, int /*src*/) override {}
  void all_gather(const Tensor& out, const Tensor& in) override {
    copy_into(out, make_view(in, out.shape(), out.strides()));
  }
  void reduce_scatter(const Tensor& out, const Tensor& in, dist::ReduceOp /*op*/) override {
    all_gather(out, in);
  }
  void join() override {}
};

std::unique_ptr<Channel> make_channel(const Job& job) {
  // A control link and a Gloo connection to each peer, and a few to listen, poll and share memory.
  try {
    if (job.world_size > 1) make_room_for_descriptors(2 * std::ssize(peers_of(job.rank, job.world_size)) + 6);
  } catch (const Error& error) {
    fail("init_process_group: ", error.what());
  }
  return std::make_unique<Channel>(job);
}

[[noreturn]] void report_mismatch(const Calls& calls) {
  std::vector<std::string> actions;  // by their lowest rank
  std::map<std::string, std::vector<int>> callers;
  for (const auto& [action, answer] : calls) {
    std::vector<int>& ranks = callers[action];
    if (ranks.empty()) actions.push_back(action);
    for (int i = 0; i < answer.count; ++i) ranks.push_back(answer.rank + i);
  }
  std::string text = "the ranks made different collective calls: ";
  for (const std::string& action : actions)
    text += concat(name_ranks(callers[action]), " called ", action, "; ");
  throw dist::MismatchError(text + "all must make the same calls in the same order");
}

}  // namespace

Group::Group(const Job& job) : channel_(make_channel(job)) {
  if (job.world_size == 1) return;
  try {
    host_ = connect_ranks(*channel_);
  } catch (const dist::CommunicationError&) {
    throw;
  } catch (const std::exception& error) {
    abandon(error.what());
    fail("init_process_group: ", error.what());
  }
}

Group::~Group() {
  if (is_inherited()) {
    // Their destructors would wait for threads that only the parent has.
    std::ignore = std::tuple(channel_.release(), cpu_.release(), gpu_.release());
    return;
  }
  if (cpu_ != nullptr) cpu_->drain();
  // First, so that a rank that still waits for this one fails, and does not hold up NCCL's shutdown.
  channel_->say_goodbye();
  gpu_.reset();
  channel_->await_release();
}

int Group::rank() const { return channel_->job().rank; }
int Group::world_size() const { return channel_->job().world_size; }
int Group::local_rank() const { return channel_->job().local_rank; }
dist::Seconds Group::timeout() const { return channel_->job().timeout; }

ControlTraffic Group::control_traffic() const { return channel_->traffic(); }

Answers Group::agree(const std::string& action, const std::string& payload, const Merge& merge,
                     std::optional<dist::Seconds> timeout) {
  if (world_size() > 1) refuse_ranks_in_capture(action.c_str());
  refuse_if_inherited();
  if (action.size() + payload.size() > kLargestCall) {
    const std::string problem =
        concat(action.substr(0, 200), " with more than ", kLargestCall, " bytes to agree on");
    agree(problem, {}, {}, timeout);
    fail("cannot make the call ", problem);
  }
  ++agreements_;
  Calls calls = channel_->exchange(action, payload, timeout.value_or(this->timeout()), merge);
  if (std::ranges::any_of(calls, [&](const Call& call) { return call.action != action; }))
    report_mismatch(calls);
  Answers answers;
  answers.reserve(calls.size());
  for (Call& call : calls) answers.push_back(std::move(call.answer));
  return answers;
}

Answers Group::gather_results(const std::string& action, const std::function<std::string()>& work) {
  // A payload is one of these, and then the result or the error's message.
  constexpr char kDone = '+';
  constexpr char kOutOfMemory = 'm';
  constexpr char kFailed = '-';
  std::exception_ptr failure;
  std::string outcome;
  const auto note_failure = [&](char kind) {
    failure = std::current_exception();
    outcome = kind + current_error_text();
  };
  const int64_t agreements_before = agreements_;
  try {
    outcome = kDone + work();
  } catch (const dist::MismatchError&) {
    if (agreements_ != agreements_before) throw;  // from a collective in `work`, so every rank has it already
    note_failure(kFailed);
  } catch (const OutOfMemoryError&) {
    note_failure(kOutOfMemory);
  } catch (...) {
    note_failure(kFailed);
  }
  Answers outcomes;
  try {
    outcomes = agree(action, outcome);
  } catch (const Error&) {
    // The others may have gone on to a collective in `work`, which is only a result of the failure here.
    if (!failure) throw;
  }
  if (failure) std::rethrow_exception(failure);
  for (auto& [rank, count, text] : outcomes) {
    const char kind = text.front();
    text.erase(0, 1);
    if (kind == kOutOfMemory) throw OutOfMemoryError(concat(text, " (on rank ", rank, ")"));
    if (kind != kDone) fail(text, " (on rank ", rank, ")");
  }
  return outcomes;
}

void Group::run_on_all(const std::string& action, const std::function<void()>& work) {
  gather_results(action, [&] {
    work();
    return std::string();
  });
}

void Group::connect_cpus() {
  agree(kFirstOnCpu);
  finish_or_abandon(this, [&] {
    auto transport = std::make_unique<CpuTransport>(*channel_, host_);
    const std::lock_guard lock(cpu_mutex_);
    cpu_ = std::move(transport);
  });
}

Transport& Group::transport(Device device) {
  static SoloTransport solo;
  if (world_size() == 1) return solo;
  if (device.is_cpu() && cpu_ == nullptr) connect_cpus();
  if (device.is_cpu()) return *cpu_;
  check_device("ProcessGroup", device);
  if constexpr (kernels::kWithCuda) {
    if (gpu_ == nullptr) gpu_ = make_nccl_transport(*this, device);
  }
  gpu_device_ = device;
  return *gpu_;
}

void Group::check_device(const char* op, Device device) const {
  if (gpu_ != nullptr && device.is_cuda() && device != gpu_device_)
    fail(op, ": the tensor is on ", device, ", but this rank joined the group with ", gpu_device_,
         "; use one GPU per process");
}

Transport* Group::begin_transfer(const Tensor& in) {
  if (in.numel() == 0) return nullptr;
  check();
  Transport& carrier = transport(in.device());
  channel_->count_call();
  count_bytes(byte_size(in));
  return &carrier;
}

void Group::start_all_reduce(const Tensor& tensor, dist::ReduceOp op) {
  if (Transport* carrier = begin_transfer(tensor)) carrier->all_reduce(tensor, op);
}

void Group::start_broadcast(const Tensor& tensor, int src) {
  if (Transport* carrier = begin_transfer(tensor)) carrier->broadcast(tensor, src);
}

void Group::start_all_gather(const Tensor& out, const Tensor& in) {
  if (Transport* carrier = begin_transfer(in)) carrier->all_gather(out, in);
}

void Group::start_reduce_scatter(const Tensor& out, const Tensor& in, dist::ReduceOp op) {
  if (Transport* carrier = begin_transfer(in)) carrier->reduce_scatter(out, in, op);
}

void Group::join() {
  if (cpu_ != nullptr) cpu_->join();
  if (gpu_ != nullptr) gpu_->join();
}

std::vector<std::span<char>> Group::shared_blocks() const {
  return cpu_ != nullptr ? cpu_->shared_blocks() : std::vector<std::span<char>>();
}

void Group::pass_shared_blocks(int64_t bytes) {
  // Too small to go through the blocks itself.
  start_all_reduce(allocate("shard_optimizer", {}, DType::U8, Device::cpu()).zero_());
  join();
  count_bytes(bytes);
}

void Group::refuse_if_inherited() const {
  if (is_inherited())
    fail("ProcessGroup: this process is a child of fork(), and only its parent is a rank of the group");
}

void Group::check() const {
  refuse_if_inherited();
  channel_->check();
}

void Group::fail_waiting(const std::string& during) { channel_->investigate(during); }

void Group::abandon(const std::string& why, int culprit) noexcept {
  channel_->break_group(
      {concat("rank ", culprit, " gave up in the middle of a collective call: ", why), culprit});
  const std::lock_guard lock(cpu_mutex_);
  if (cpu_ != nullptr) cpu_->drain();
}

}  // namespace lockstep::detail
