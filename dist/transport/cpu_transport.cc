#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/dist/control/signal_block.h>
#include <lockstep/dist/transport/cpu_transport.h>

namespace lockstep::detail {
namespace {

using kernels::cpu::Combination;

std::span<char> bytes_of(const Tensor& tensor) { return {data<char>(tensor), byte_size(tensor)}; }

Combination combination(dist::ReduceOp op) {
  if (op == dist::ReduceOp::Min) return Combination::Min;
  return op == dist::ReduceOp::Max ? Combination::Max : Combination::Sum;
}

}  // namespace

CpuTransport::CpuTransport(Channel& channel, const std::string& host)
    : channel_(channel), collectives_(channel, host) {
  const SignalBlock block;
  thread_ = std::thread([this] { serve(); });
}

CpuTransport::~CpuTransport() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  has_work_.notify_one();
  thread_.join();
}

void CpuTransport::all_reduce(const Tensor& tensor, dist::ReduceOp op) {
  const auto run = [this, bytes = bytes_of(tensor), dtype = tensor.dtype(), op] {
    collectives_.all_reduce(bytes, dtype, combination(op));
  };
  start({"an all-reduce", run}, {tensor});
}

void CpuTransport::broadcast(const Tensor& tensor, int src) {
  const auto run = [this, bytes = bytes_of(tensor), src] { collectives_.broadcast(bytes, src); };
  start({"a broadcast", run}, {tensor});
}

void CpuTransport::all_gather(const Tensor& out, const Tensor& in) {
  const auto run = [this, to = bytes_of(out), from = bytes_of(in)] { collectives_.all_gather(to, from); };
  start({"an all-gather", run}, {out, in});
}

void CpuTransport::reduce_scatter(const Tensor& out, const Tensor& in, dist::ReduceOp op) {
  const auto run = [this, to = bytes_of(out), from = bytes_of(in), dtype = in.dtype(), op] {
    collectives_.reduce_scatter(to, from, dtype, combination(op));
  };
  start({"a reduce-scatter", run}, {out, in});
}

void CpuTransport::join() {
  if (!drain()) channel_.check();
}

bool CpuTransport::drain() {
  std::unique_lock lock(mutex_);
  // The work's own waits have the deadlines.
  is_idle_.wait(lock, [&] { return queue_.empty(); });
  held_.clear();
  return !failed_;
}

void CpuTransport::start(Work work, std::initializer_list<Tensor> tensors) {
  {
    const std::lock_guard lock(mutex_);
    for (const Tensor& tensor : tensors) held_.push_back(tensor.impl().storage);
    queue_.push_back(std::move(work));
  }
  has_work_.notify_one();
}

void CpuTransport::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [&] { return closing_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const Work& work = queue_.front();
    lock.unlock();
    const bool finished = attempt(work);
    lock.lock();
    failed_ |= !finished;
    queue_.pop_front();
    if (queue_.empty()) is_idle_.notify_all();
  }
}

bool CpuTransport::attempt(const Work& work) {
  try {
    try {
      channel_.check(work.name);
      work.run();
      channel_.count_transfer();
      return true;
    } catch (const std::exception&) {
      channel_.investigate(work.name);
    }
  } catch (const dist::CommunicationError&) {  // the channel keeps it for `join`
    collectives_.close();
    return false;
  }
}

}  // namespace lockstep::detail
