#include <algorithm>

#include <lockstep/core/autograd/gradient_writer.h>
#include <lockstep/kernels/calls/accumulate_many.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep::detail {
namespace {

constexpr const char* kAccumulate = "accumulate_grad";

}  // namespace

void GradientWriter::add(Leaf& leaf, const Tensor& gradient) {
  const Tensor& grad = leaf.gradient.buffer();
  // The kernel widens a 16-bit gradient itself. One that has to be reordered is widened by that copy.
  const MemoryFormat format = format_of(grad);
  const bool is_usable =
      kernels::compute_dtype(gradient.dtype()) == grad.dtype() && gradient.is_contiguous(format);
  const Tensor incoming = is_usable ? gradient : converted(kAccumulate, gradient, grad.dtype(), format);
  const Tensor divisor = scale_ ? scale_->own.scale.to(leaf.device) : Tensor();
  const kernels::Accumulate call{.grad = data(grad),
                                 .incoming = data(incoming),
                                 .incoming_dtype = incoming.dtype(),
                                 .numel = grad.numel(),
                                 .scale = data<float>(divisor),
                                 .weight = data<double>(weight_),
                                 .overwrite = !leaf.has_grad()};
  // A copy of the scale on another device would not outlive this call.
  const bool waits =
      kernels::AccumulateMany::suits(call, leaf.device) && (!scale_ || divisor.is_same(scale_->own.scale));
  if (call.numel > 0 && waits) {
    const bool has_room = waiting_.size() < kernels::AccumulateMany::kMaxItems;
    if (!has_room || (!gradients_.empty() && gradients_.front().device() != leaf.device)) flush();
    gradients_.push_back(incoming);
    waiting_.push_back(call);
  } else if (call.numel > 0) {
    kernels::dispatch(kAccumulate, leaf.device, call);
  }
  leaf.gradient.note_contribution(weight_.defined());
  if (scale_) leaf.gradient.note_scale(scale_);
}

void GradientWriter::flush() {
  if (waiting_.empty()) return;
  const std::vector<kernels::Accumulate> items = std::exchange(waiting_, {});
  const std::vector<Tensor> gradients = std::exchange(gradients_, {});
  const kernels::Span span(kernels::SpanKind::Op, kAccumulate);
  kernels::dispatch(kAccumulate, gradients.front().device(), kernels::AccumulateMany{items});
}

void GradientWriter::flush(const Leaf& leaf) {
  if (std::ranges::find(waiting_, data(leaf.gradient.values()), &kernels::Accumulate::grad) != waiting_.end())
    flush();
}

}  // namespace lockstep::detail
