#include <bit>
#include <map>
#include <mutex>
#include <optional>

#include <lockstep/core/ops/attention_self_check.h>
#include <lockstep/core/ops/attention_vendor.h>
#include <lockstep/core/tensor/op_observer.h>
#include <lockstep/kernels/runtime/capture.h>
#include <lockstep/kernels/runtime/dispatch.h>
#include <lockstep/kernels/runtime/fallback.h>
#include <lockstep/kernels/shape.h>

namespace lockstep::detail {
namespace {

using kernels::AttentionDeclined;
using kernels::FusedAttention;
using kernels::FusedAttentionGrad;

/// All that tells one of the vendor's plans from another.
using AttentionKey = std::vector<int64_t>;

void add_strides(AttentionKey& key, std::initializer_list<kernels::HeadArray> arrays) {
  for (const kernels::HeadArray& array : arrays)
    key.insert(key.end(), array.strides.begin(), array.strides.end());
}

AttentionKey key_of(const FusedAttention& c, Device device) {
  AttentionKey key{device.index(), static_cast<int64_t>(c.q.dtype), std::bit_cast<int64_t>(c.scale)};
  key.insert(key.end(), {c.batch, c.heads, c.kv_heads, c.queries, c.keys, c.width, c.value_width});
  key.insert(key.end(), {c.causal, c.diagonal, c.statistics != nullptr});
  add_strides(key, {c.q, c.k, c.v, c.out});
  return key;
}

AttentionKey key_of(const FusedAttentionGrad& c, Device device) {
  AttentionKey key = key_of(c.forward, device);
  add_strides(key, {c.dout, c.dq, c.dk, c.dv});
  return key;
}

std::string describe_attention(const FusedAttention& c, Device device) {
  return concat("a query of ", Shape{c.batch, c.heads, c.queries, c.width}, " and a value of ",
                Shape{c.batch, c.kv_heads, c.keys, c.value_width}, " in ", c.q.dtype, " on ", device);
}

std::string describe_attention(const FusedAttentionGrad& c, Device device) {
  return "the gradient with " + describe_attention(c.forward, device);
}

/// The plans that have been tried, each with why it must not be used, if it must not.
class TriedAttention {
 public:
  /// Whether it has been tried. Throws its `AttentionDeclined`, if it has one.
  bool has_passed(const AttentionKey& key) {
    const std::lock_guard lock(mutex_);
    const auto known = refusals_.find(key);
    if (known == refusals_.end()) return false;
    if (known->second) throw AttentionDeclined(*known->second);
    return true;
  }

  void note(const AttentionKey& key, const std::optional<AttentionDeclined>& refusal) {
    const std::lock_guard lock(mutex_);
    refusals_.insert_or_assign(key, refusal);
  }

 private:
  std::mutex mutex_;
  std::map<AttentionKey, std::optional<AttentionDeclined>> refusals_;
};

TriedAttention& tried_attention() {
  static auto* const tried = new TriedAttention;  // never destroyed: threads may outlive main
  return *tried;
}

template <class Call>
bool try_vendor(const char* op, Device device, const Call& call) {
  const auto fall_back = [&](const char* what, const std::string& reason) {
    const kernels::Span span(kernels::SpanKind::Kernel, op, device);
    kernels::note_fallback(
        what, [&] { return describe_attention(call, device) + (reason.empty() ? "" : ": ") + reason; });
    return false;
  };
  const AttentionKey key = key_of(call, device);
  try {
    if (!tried_attention().has_passed(key)) {
      if (kernels::current_capture != nullptr)
        return fall_back(
            "cuDNN's attention cannot be checked inside a capture, so a new shape runs in blocks", "");
      if (!passes_self_check(op, device, call))
        throw AttentionDeclined("cuDNN's attention failed its self-check, so it runs in blocks", "");
      tried_attention().note(key, std::nullopt);
    }
    kernels::dispatch(op, device, call);
    return true;
  } catch (const AttentionDeclined& refusal) {
    tried_attention().note(key, refusal);
    return fall_back(refusal.fallback(), refusal.what());
  } catch (const OutOfMemoryError&) {
    // A checkpoint's two runs have to take the same path, and memory may be short in only one of them.
    if (std::is_same_v<Call, FusedAttention> && current_observer != nullptr) throw;
    // Blocks are smaller, and may still fit. This says nothing about the plan, so it is not remembered.
    return fall_back("cuDNN has no memory for an attention, so it runs in blocks", "");
  }
}

template <class Call>
bool try_attention(const char* op, Device device, const Call& call) {
  if (!call.runs_on(device)) return false;
  if (FusedAttention::is_vendors(device)) return try_vendor(op, device, call);
  kernels::dispatch(op, device, call);
  return true;
}

}  // namespace

bool try_dispatch(const char* op, Device device, const FusedAttention& call) {
  return try_attention(op, device, call);
}

bool try_dispatch(const char* op, Device device, const FusedAttentionGrad& call) {
  return try_attention(op, device, call);
}

}  // namespace lockstep::detail
