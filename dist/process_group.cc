#include <algorithm>

#include <lockstep/core/autograd.h>
#include <lockstep/core/creation.h>
#include <lockstep/core/ops/in_place.h>
#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/dist/control/job.h>
#include <lockstep/dist/transport/group.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::dist {

using namespace detail;

namespace {

struct Proposal {
  std::string action;
  std::string payload = {};
  std::optional<Seconds> timeout = {};
};

/// Agrees on the call that `prepare` checks and describes. If that throws, the other ranks learn of it
/// instead of waiting: all get a `MismatchError`, or the error itself if all had the same.
template <class Prepare>
Answers propose(Group& group, const char* op, const Prepare& prepare) {
  Proposal proposal;
  try {
    proposal = prepare();
  } catch (const Error& error) {
    group.agree(concat(op, ", which it could not start (", error.what(), ")"));
    throw;
  }
  return group.agree(proposal.action, proposal.payload, {}, proposal.timeout);
}

/// Runs what the ranks have agreed on. The others are waiting by now, so a failure has to break the group.
template <class Work>
void carry_out(Group& group, const Work& work) {
  finish_or_abandon(group.world_size() > 1 ? &group : nullptr, [&] {
    const NoGrad no_grad;
    work();
    group.join();
  });
}

/// Leaves out which GPU it is on, and if `ragged` its first size, since these may differ between ranks.
std::string describe(const Tensor& tensor, bool ragged = false) {
  std::string sizes;
  for (int d = 0; d < tensor.dim(); ++d)
    sizes += d > 0 ? concat(", ", tensor.size(d)) : ragged ? "*" : concat(tensor.size(d));
  return concat(tensor.dtype(), " [", sizes, "] on ", tensor.device().is_cpu() ? "cpu" : "cuda");
}

const char* name_of(ReduceOp op) {
  return op == ReduceOp::Sum ? "sum" : op == ReduceOp::Avg ? "avg" : op == ReduceOp::Min ? "min" : "max";
}

void check_input(const Group& group, const char* op, const Tensor& tensor) {
  if (!tensor.defined()) fail(op, ": the tensor is undefined");
  group.check_device(op, tensor.device());
  if (tensor.requires_grad() && thread_modes.grad)
    fail(op,
         ": a collective cannot be differentiated, and the tensor requires a gradient; detach() it, or call "
         "this under NoGrad");
}

void check_destination(const Group& group, const char* op, const Tensor& tensor) {
  check_input(group, op, tensor);
  begin_write(op, tensor, {});
  --version(tensor);  // the write counts once the ranks have agreed on it
}

void check_reduction(const char* op, const Tensor& tensor, ReduceOp reduction) {
  if (reduction == ReduceOp::Avg && !is_floating_point(tensor.dtype()))
    fail(op, ": cannot average a tensor of ", tensor.dtype(), "; convert it to a floating-point dtype");
}

void check_source(const Group& group, const char* op, int src) {
  if (src < 0 || src >= group.world_size())
    fail(op, ": src is ", src, ", but the ranks are numbered 0 to ", group.world_size() - 1);
}

/// The tensor as a transport takes it, which is a copy only if it has to be. The sum behind a 16-bit
/// average could overflow, so that travels as f32.
Tensor for_wire(const Tensor& tensor, ReduceOp op = ReduceOp::Sum) {
  const NoGrad no_grad;
  if (tensor.dtype() == DType::Bool) return tensor.to(DType::U8).contiguous();
  if (op == ReduceOp::Avg && element_size(tensor.dtype()) == 2) return tensor.to(DType::F32).contiguous();
  return tensor.contiguous();
}

ReduceOp for_wire(ReduceOp op, DType dtype) {
  if (op == ReduceOp::Sum && dtype == DType::Bool) return ReduceOp::Max;
  return op == ReduceOp::Avg ? ReduceOp::Sum : op;
}

Tensor empty_like_but(const Tensor& tensor, const Shape& shape) {
  return empty(shape, {.dtype = tensor.dtype(), .device = tensor.device()});
}

}  // namespace

ProcessGroup::ProcessGroup() : impl_(std::make_shared<Group>(Job{})) {}

int ProcessGroup::rank() const { return impl_->rank(); }
int ProcessGroup::world_size() const { return impl_->world_size(); }
int ProcessGroup::local_rank() const { return impl_->local_rank(); }
int64_t ProcessGroup::bytes_communicated() const { return impl_->bytes_communicated(); }

void ProcessGroup::all_reduce(const Tensor& tensor, ReduceOp op) const {
  constexpr const char* kOp = "all_reduce";
  Tensor wire;
  propose(*impl_, kOp, [&] {
    check_destination(*impl_, kOp, tensor);
    check_reduction(kOp, tensor, op);
    wire = for_wire(tensor, op);
    return Proposal{concat(kOp, "(", name_of(op), ") of ", describe(tensor))};
  });
  ++version(tensor);
  if (world_size() == 1) return;
  carry_out(*impl_, [&] { impl_->start_all_reduce(wire, for_wire(op, tensor.dtype())); });
  const NoGrad no_grad;
  if (op == ReduceOp::Avg) wire.div_(world_size());
  if (!wire.is_same(tensor)) tensor.copy_(wire);
}

void ProcessGroup::broadcast(const Tensor& tensor, int src) const {
  constexpr const char* kOp = "broadcast";
  Tensor wire;
  propose(*impl_, kOp, [&] {
    check_destination(*impl_, kOp, tensor);
    check_source(*impl_, kOp, src);
    wire = for_wire(tensor);
    return Proposal{concat(kOp, "(src=", src, ") of ", describe(tensor))};
  });
  ++version(tensor);
  carry_out(*impl_, [&] { impl_->start_broadcast(wire, src); });
  const NoGrad no_grad;
  if (rank() != src && !wire.is_same(tensor)) tensor.copy_(wire);
}

std::vector<Tensor> ProcessGroup::all_gather(const Tensor& tensor) const {
  constexpr const char* kOp = "all_gather";
  Tensor wire;
  const Answers lengths = propose(*impl_, kOp, [&] {
    check_input(*impl_, kOp, tensor);
    wire = for_wire(tensor).detach();
    if (wire.dim() == 0) wire = wire.view({1});
    return Proposal{concat(kOp, " of ", describe(tensor, true)), std::to_string(wire.size(0))};
  });
  std::vector<int64_t> rows;
  for (const Answer& answer : lengths) rows.insert(rows.end(), answer.count, std::stoll(answer.payload));

  // Transports need equal parts, so each is padded to the longest.
  const int64_t longest = std::ranges::max(rows);
  Tensor all;
  carry_out(*impl_, [&] {
    Shape shape = wire.shape();
    shape[0] = longest;
    if (wire.size(0) < longest) {
      const Tensor padded = empty_like_but(wire, shape).zero_();
      padded.slice(0, 0, wire.size(0)).copy_(wire);
      wire = padded;
    }
    shape[0] = longest * world_size();
    all = empty_like_but(wire, shape);
    impl_->start_all_gather(all, wire);
  });

  all = all.to(tensor.dtype());
  std::vector<Tensor> parts;
  for (int rank = 0; rank < world_size(); ++rank) {
    const int64_t begin = rank * longest;
    parts.push_back(tensor.dim() == 0 ? all[rank] : all.slice(0, begin, begin + rows[rank]));
  }
  return parts;
}

Tensor ProcessGroup::reduce_scatter(const Tensor& tensor, ReduceOp op) const {
  constexpr const char* kOp = "reduce_scatter";
  Tensor wire;
  Tensor part;
  propose(*impl_, kOp, [&] {
    check_input(*impl_, kOp, tensor);
    check_reduction(kOp, tensor, op);
    if (tensor.dim() == 0 || tensor.size(0) % world_size() != 0)
      fail(kOp, ": cannot cut the first dimension of ", tensor.shape(), " into ", world_size(),
           " equal parts");
    wire = for_wire(tensor, op);
    Shape shape = tensor.shape();
    shape[0] /= world_size();
    part = empty_like_but(wire, shape);
    return Proposal{concat(kOp, "(", name_of(op), ") of ", describe(tensor))};
  });
  carry_out(*impl_, [&] { impl_->start_reduce_scatter(part, wire, for_wire(op, tensor.dtype())); });
  if (op == ReduceOp::Avg) part.div_(world_size());
  return part.to(tensor.dtype());
}

std::string ProcessGroup::broadcast_bytes(const std::string& bytes, int src) const {
  constexpr const char* kOp = "broadcast_bytes";
  // A short text travels with the agreement, so that a job on GPUs does not have to connect Gloo for it.
  constexpr size_t kLongestInline = 64 << 10;
  constexpr char kInline = '=';
  const Answers offers = propose(*impl_, kOp, [&] {
    check_source(*impl_, kOp, src);
    Proposal proposal{concat(kOp, "(src=", src, ")")};
    if (rank() == src)
      proposal.payload = bytes.size() <= kLongestInline ? kInline + bytes : std::to_string(bytes.size());
    return proposal;
  });
  const std::string& offer = payload_of(offers, src);
  if (offer.starts_with(kInline)) {
    impl_->count_bytes(offer.size() - 1);
    return offer.substr(1);
  }
  std::string result;
  carry_out(*impl_, [&] {
    const int64_t size = std::stoll(offer);
    result = rank() == src ? bytes : std::string(size, '\0');
    impl_->start_broadcast(borrow(result.data(), {size}, DType::U8, Device::cpu()), src);
  });
  return result;
}

void ProcessGroup::barrier(std::optional<Seconds> timeout) const {
  constexpr const char* kOp = "barrier";
  propose(*impl_, kOp, [&] {
    if (timeout) check_timeout(kOp, *timeout);
    return Proposal{.action = kOp, .timeout = timeout};
  });
}

ProcessGroup init_process_group(const ProcessGroupOptions& options) {
  return ProcessGroup(std::make_shared<Group>(describe_job(options)));
}

}  // namespace lockstep::dist
