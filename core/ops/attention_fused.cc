#include <algorithm>

#include <lockstep/core/creation.h>
#include <lockstep/core/ops/attention_fused.h>
#include <lockstep/core/ops/attention_vendor.h>
#include <lockstep/core/tensor/layout.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/kernels/calls/fused_attention.h>

namespace lockstep::detail {
namespace {

kernels::HeadArray head_array(const Tensor& x) {
  if (!x.defined()) return {};
  return {data(x), x.dtype(), {x.strides()[0], x.strides()[1], x.strides()[2], x.strides()[3]}};
}

kernels::HeadArray broadcast_head_array(const Tensor& x) {
  kernels::HeadArray array = head_array(x);
  for (int d = 0; x.defined() && d < 4; ++d) array.strides[d] *= x.size(d) == 1 ? 0 : 1;
  return array;
}

kernels::FusedAttention fused_call(const AttentionProblem& problem, const FusedAttended& results) {
  const bool has_wide_out = results.kept_out.defined() && results.kept_out.dtype() != problem.q.dtype();
  return {.batch = problem.q.size(0),
          .heads = problem.q.size(1),
          .kv_heads = problem.k.size(1),
          .queries = problem.q.size(2),
          .keys = problem.k.size(2),
          .width = problem.q.size(3),
          .value_width = problem.v.size(3),
          .scale = problem.scale,
          .causal = problem.causal,
          .diagonal = problem.diagonal,
          .q = head_array(problem.q),
          .k = head_array(problem.k),
          .v = head_array(problem.v),
          .out = head_array(results.out),
          .addends = {broadcast_head_array(problem.addends[0]), broadcast_head_array(problem.addends[1])},
          .allowed = broadcast_head_array(problem.allowed),
          .dropout = {data<kernels::RandomState>(problem.draw), problem.dropout_p},
          .statistics = data(results.statistics),
          .wide_out = has_wide_out ? data(results.kept_out) : nullptr};
}

/// Room that is laid out as q, k and v are. The backward of the `chunk` or `unbind` that made them then finds
/// its whole gradient in place. They may be packed by head or within each head.
AttentionGradients room_like_inputs(const AttentionProblem& problem) {
  const auto like = [&](const Tensor& x) {
    return allocate_in_order_of(problem.op, x, x.shape(), x.dtype());
  };
  for (const int dim : {1, 3}) {
    const Tensor packed = joined_view(std::array{problem.q, problem.k, problem.v}, dim);
    if (!packed.defined()) continue;
    const Tensor room = like(packed);
    const int64_t k_start = problem.q.size(dim);
    const int64_t v_start = k_start + problem.k.size(dim);
    return {room.slice(dim, 0, k_start), room.slice(dim, k_start, v_start), room.slice(dim, v_start)};
  }
  return {like(problem.q), like(problem.k), like(problem.v)};
}

}  // namespace

std::optional<FusedAttended> attend_fused(const AttentionProblem& problem, bool for_gradient) {
  const Tensor& q = problem.q;
  const DType wide = kernels::compute_dtype(q.dtype());
  FusedAttended results{allocate_in_order_of(problem.op, q, problem.out_shape(), q.dtype())};
  if (for_gradient) {
    results.statistics = allocate(problem.op, {q.size(0), q.size(1), q.size(2), 2}, wide, q.device());
    const bool keeps_wide = q.device().is_cpu() && q.dtype() != wide;
    results.kept_out = keeps_wide ? allocate(problem.op, problem.out_shape(), wide, q.device()) : results.out;
  }
  if (!try_dispatch(problem.op, q.device(), fused_call(problem, results))) return {};
  return results;
}

std::optional<AttentionGradients> fused_attention_gradients(const AttentionProblem& problem,
                                                            const Tensor& statistics, const Tensor& kept_out,
                                                            const Tensor& g, const AttentionNeeds& needs) {
  // cuDNN's plan is for a gradient that is laid out as the result.
  Tensor dout = g;
  const auto is_alike = [&] {
    return broadcast_head_array(g).strides == broadcast_head_array(kept_out).strides;
  };
  if (kernels::FusedAttention::is_vendors(g.device())) {
    if (!is_alike()) {
      dout = allocate_in_order_of(problem.op, kept_out, g.shape(), g.dtype());
      copy_into(dout, g);
    }
    dout = make_view(dout, g.shape(), kept_out.strides());
  }
  AttentionGradients gradients = room_like_inputs(problem);
  kernels::FusedAttentionGrad call{.forward = fused_call(problem, {kept_out, statistics, kept_out}),
                                   .dout = head_array(dout),
                                   .dq = head_array(gradients.q),
                                   .dk = head_array(gradients.k),
                                   .dv = head_array(gradients.v)};
  for (const int i : {0, 1}) {
    if (!needs.addends[i]) continue;
    const Tensor& addend = problem.addends[i];
    gradients.addends[i] = zeros(addend.shape(), {.dtype = statistics.dtype(), .device = g.device()});
    // What is added to all of a query's scores alike does not change its weights.
    if (addend.size(3) > 1) call.daddends[i] = broadcast_head_array(gradients.addends[i]);
  }
  if (!try_dispatch(problem.op, g.device(), call)) return {};
  return gradients;
}

}  // namespace lockstep::detail
