#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/dist/transport/nccl/communicator.h>
#include <lockstep/dist/transport/nccl/watchdog.h>
#include <lockstep/kernels/cuda/runtime/per_device.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {
namespace {

using kernels::cuda::activate;
using kernels::cuda::Event;
using kernels::cuda::Stream;

ncclDataType_t nccl_type(DType dtype) {
  switch (dtype) {
    case DType::Bool:
    case DType::U8:
      return ncclUint8;
    case DType::I32:
      return ncclInt32;
    case DType::I64:
      return ncclInt64;
    case DType::F16:
      return ncclFloat16;
    case DType::BF16:
      return ncclBfloat16;
    case DType::F32:
      return ncclFloat32;
    case DType::F64:
      break;
  }
  return ncclFloat64;
}

ncclRedOp_t nccl_op(dist::ReduceOp op) {
  if (op == dist::ReduceOp::Min) return ncclMin;
  return op == dist::ReduceOp::Max ? ncclMax : ncclSum;
}

size_t count(const Tensor& tensor) { return static_cast<size_t>(tensor.numel()); }

// All of a device's communicators share it: their kernels could deadlock if ranks ran them in different
// orders.
struct CommunicationStream : Stream {
  using Stream::Stream;
};

class NcclTransport final : public Transport {
 public:
  NcclTransport(Group& group, Device device)
      : stream_(kernels::cuda::per_device<CommunicationStream>(device)),
        communicator_(std::make_shared<Communicator>(group)),
        watchdog_(*communicator_, group, device) {
    communicator_->connect(device);
    kernels::cuda::watch(device, communicator_);
  }

  ~NcclTransport() override {
    // If this fails the context is broken, and the next call says so.
    try {
      join();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
    const bool unwinding = std::uncaught_exceptions() > exceptions_at_start_;
    kernels::cuda::unwatch(stream_.device(), *communicator_, communicator_->close(unwinding));
  }

  void all_reduce(const Tensor& tensor, dist::ReduceOp op) override {
    start("all_reduce", tensor, tensor, [&](ncclComm_t comm) {
      return ncclAllReduce(data(tensor), data(tensor), count(tensor), nccl_type(tensor.dtype()), nccl_op(op),
                           comm, stream_.handle());
    });
  }

  void broadcast(const Tensor& tensor, int src) override {
    start("broadcast", tensor, tensor, [&](ncclComm_t comm) {
      return ncclBroadcast(data(tensor), data(tensor), count(tensor), nccl_type(tensor.dtype()), src, comm,
                           stream_.handle());
    });
  }

  void all_gather(const Tensor& out, const Tensor& in) override {
    start("all_gather", out, in, [&](ncclComm_t comm) {
      return ncclAllGather(data(in), data(out), count(in), nccl_type(in.dtype()), comm, stream_.handle());
    });
  }

  void reduce_scatter(const Tensor& out, const Tensor& in, dist::ReduceOp op) override {
    start("reduce_scatter", out, in, [&](ncclComm_t comm) {
      return ncclReduceScatter(data(in), data(out), count(out), nccl_type(in.dtype()), nccl_op(op), comm,
                               stream_.handle());
    });
  }

  void join() override {
    const Stream& compute = activate(stream_.device());
    if (in_use_.empty()) return;
    compute.wait(Event(stream_));
    in_use_.clear();
  }

 private:
  void start(const char* name, const Tensor& out, const Tensor& in, const Communicator::Call& call) {
    in_use_.insert(in_use_.end(), {out.impl().storage, in.impl().storage});
    stream_.wait(Event(activate(stream_.device())));
    communicator_->issue(concat(name, " of ", in.numel(), " ", in.dtype(), " on ", in.device()), stream_,
                         call);
  }

  const Stream& stream_;
  std::shared_ptr<Communicator> communicator_;
  /// Held until the compute stream has waited, after which its order makes reuse safe. Unlike deferring each
  /// block behind an event, that keeps memory use independent of timing.
  std::vector<std::shared_ptr<Storage>> in_use_;
  int exceptions_at_start_ = std::uncaught_exceptions();
  Watchdog watchdog_;
};

}  // namespace

std::unique_ptr<Transport> make_nccl_transport(Group& group, Device device) {
  return std::make_unique<NcclTransport>(group, device);
}

}  // namespace lockstep::detail
