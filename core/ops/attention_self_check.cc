#include <cmath>
#include <limits>

#include <lockstep/core/elementwise.h>
#include <lockstep/core/joining.h>
#include <lockstep/core/ops/attention_blocks.h>
#include <lockstep/core/ops/attention_self_check.h>
#include <lockstep/core/random.h>
#include <lockstep/core/tensor/op_observer.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep::detail {
namespace {

/// The ops in its scope are not recorded, observed or profiled, and draw from a generator of their own.
class [[nodiscard]] Unnoticed {
 public:
  Unnoticed() = default;
  Unnoticed(const Unnoticed&) = delete;
  Unnoticed& operator=(const Unnoticed&) = delete;
  ~Unnoticed() {
    current_observer = observer_;
    kernels::current_tracer = tracer_;
  }

 private:
  ModeGuard modes_ = plain_modes();
  OpObserver* observer_ = std::exchange(current_observer, nullptr);
  kernels::Tracer* tracer_ = std::exchange(kernels::current_tracer, nullptr);
  GeneratorGuard generator_{Generator(0)};  ///< after `observer_`, which would be told of it
};

/// One call's made-up inputs, and whether any result so far was wrong.
class AttentionTrial {
 public:
  /// Points the call's q, k and v at arrays of its own.
  AttentionTrial(const char* op, Device device, kernels::FusedAttention& call)
      : device_(device),
        kv_heads_(call.kv_heads),
        spread_(1 / std::sqrt(call.scale * std::sqrt(static_cast<double>(call.width)))),
        q_(replace(call.q, {call.batch, call.heads, call.queries, call.width}, spread_)),
        k_(replace(call.k, {call.batch, call.kv_heads, call.keys, call.width}, spread_)),
        v_(replace(call.v, {call.batch, call.kv_heads, call.keys, call.value_width}, 1)) {
    // The first column makes the shift, which is the same for all keys.
    k_.select(3, 0).fill_(spread_);
    q_.select(3, 0).slice(2, 1, call.queries, 2).fill_(-100 / (call.scale * spread_));
    sampled_ = {{op, call.scale, call.causal, call.diagonal}, sample(q_), sample(k_), sample(v_)};
  }

  /// Points `array` at new memory that holds normal numbers.
  Tensor replace(kernels::HeadArray& array, const Shape& shape, double deviation) const {
    int64_t span = 1;
    for (int d = 0; d < 4; ++d) span += (shape[d] - 1) * array.strides[d];
    const Tensor memory = empty(span, {.dtype = array.dtype, .device = device_});
    array.data = data(memory);
    return with_strides(memory, array, shape).normal_(0, deviation);
  }

  void check_forward(const char* op, const kernels::FusedAttention& call) {
    const Tensor out = unwritten(call.out, out_shape());
    kernels::dispatch(op, device_, call);
    compare(sample(out), attend_in_blocks(sampled_));
  }

  void check_gradients(const char* op, const kernels::FusedAttentionGrad& call, const Tensor& dout) {
    const Tensor dq = unwritten(call.dq, q_.shape());
    const Tensor dk = unwritten(call.dk, k_.shape());
    const Tensor dv = unwritten(call.dv, v_.shape());
    kernels::dispatch(op, device_, call.forward);
    kernels::dispatch(op, device_, call);
    const AttentionGradients expected =
        attention_gradients_in_blocks(sampled_, sample(dout), {.q = true, .k = true, .v = true});
    // With only a few keys, dq and dk can cancel by chance, while their rounding errors stay as large as
    // ever.
    const double usual_row =
        sampled_.scale * spread_ * std::sqrt(static_cast<double>(q_.size(3) * v_.size(3))) / 4;
    // The shift makes the first column of dk large enough to hide the others.
    compare(sample(dq), expected.q, usual_row);
    compare(sample(dk).slice(3, 1), expected.k.slice(3, 1), usual_row);
    compare(sample(dv), expected.v);
  }

  Shape out_shape() const { return {q_.size(0), q_.size(1), q_.size(2), v_.size(3)}; }

  /// Unlike `item`, this does not raise a bad index of the caller's.
  bool passed() const {
    const auto read = kernels::runtime(device_).start_read(data(wrong_), 1);
    return *static_cast<const uint8_t*>(read->wait()) == 0;
  }

 private:
  static Tensor with_strides(const Tensor& memory, const kernels::HeadArray& array, const Shape& shape) {
    return make_view(memory, shape, {array.strides[0], array.strides[1], array.strides[2], array.strides[3]});
  }

  /// The memory of a result, filled with NaN so that anything that the call leaves out shows.
  Tensor unwritten(const kernels::HeadArray& array, const Shape& shape) const {
    return with_strides(borrow(array.data, shape, array.dtype, device_), array, shape)
        .fill_(std::numeric_limits<double>::quiet_NaN());
  }

  /// As a batch of two in f32: what belongs to the very first head of k, and to the very last.
  Tensor sample(const Tensor& x) const {
    const int64_t heads = x.size(1) / kv_heads_;
    return cat({x.slice(0, 0, 1).slice(1, 0, heads), x.slice(0, -1).slice(1, -heads)}, 0).to(DType::F32);
  }

  void compare(const Tensor& actual, const Tensor& expected, double least_norm = 0) {
    // About ten times the error of rounding to bf16.
    constexpr double kTolerance = 1.0 / 32;
    // Written so that NaN is wrong.
    const Tensor wrong = ~((actual - expected).norm() <= kTolerance * (expected.norm() + least_norm));
    wrong_ = wrong_.defined() ? wrong_ | wrong : wrong;
  }

  Device device_;
  int64_t kv_heads_;
  double spread_;  ///< the deviation of q and k that gives the scaled scores one of 1
  Tensor q_;
  Tensor k_;
  Tensor v_;
  AttentionProblem sampled_ = {};
  Tensor wrong_;
};

}  // namespace

bool passes_self_check(const char* op, Device device, const kernels::FusedAttention& call) {
  const Unnoticed unnoticed;
  kernels::FusedAttention made_up = call;
  AttentionTrial trial(op, device, made_up);
  trial.check_forward(op, made_up);
  return trial.passed();
}

bool passes_self_check(const char* op, Device device, const kernels::FusedAttentionGrad& call) {
  const Unnoticed unnoticed;
  kernels::FusedAttentionGrad made_up = call;
  kernels::FusedAttention& forward = made_up.forward;
  AttentionTrial trial(op, device, forward);
  // The caller still needs its own `out` and statistics.
  const Tensor out = trial.replace(forward.out, trial.out_shape(), 1);
  const Tensor statistics =
      allocate(op, {forward.batch, forward.heads, forward.queries, 2}, DType::F32, device);
  forward.statistics = data(statistics);
  const Tensor dout = trial.replace(made_up.dout, trial.out_shape(), 1);
  trial.check_gradients(op, made_up, dout);
  return trial.passed();
}

}  // namespace lockstep::detail
