#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/joining.h>
#include <lockstep/core/matmul.h>
#include <lockstep/core/ops/attention.h>
#include <lockstep/core/ops/autocast.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/nn/attention.h>
#include <lockstep/nn/init.h>

namespace lockstep::nn {

using namespace detail;

namespace {

constexpr const char* kOp = "MultiheadAttention";
enum Projection { kQuery, kKey, kValue };

int64_t input_width(int which, int64_t embed_dim, const MultiheadAttentionOptions& options) {
  return which == kQuery ? embed_dim : (which == kKey ? options.kdim : options.vdim).value_or(embed_dim);
}

bool is_packed(int64_t embed_dim, const MultiheadAttentionOptions& options) {
  return input_width(kKey, embed_dim, options) == embed_dim &&
         input_width(kValue, embed_dim, options) == embed_dim;
}

/// The first parameter to be made, so it checks the arguments for all.
Tensor packed_weight(int64_t embed_dim, int64_t num_heads, const MultiheadAttentionOptions& options) {
  if (embed_dim < 1 || num_heads < 1 || embed_dim % num_heads != 0)
    fail(kOp, ": an embed_dim of ", embed_dim, " cannot be split into ", num_heads, " heads");
  for (const int which : {kKey, kValue}) {
    const int64_t width = input_width(which, embed_dim, options);
    if (width < 1) fail(kOp, ": kdim and vdim must be positive, got ", width);
  }
  check_sizes(kOp, {3, embed_dim, embed_dim});
  check_probability(kOp, "dropout", options.dropout);
  return is_packed(embed_dim, options) ? init::xavier_uniform_(empty({3 * embed_dim, embed_dim})) : Tensor();
}

Tensor separate_weight(int which, int64_t embed_dim, const MultiheadAttentionOptions& options) {
  if (is_packed(embed_dim, options)) return {};
  return init::xavier_uniform_(empty({embed_dim, input_width(which, embed_dim, options)}));
}

Tensor appended_row(int64_t embed_dim, const MultiheadAttentionOptions& options) {
  return options.add_bias_kv ? init::xavier_normal_(empty({1, 1, embed_dim})) : Tensor();
}

/// Adds a mask of [..., S] in this layer's convention to `masks`, leaving the `appended` keys visible.
void add_mask(AttentionOptions& masks, Tensor mask, int64_t appended) {
  if (appended > 0) {
    const Shape shape = join(part(mask.shape(), 0, mask.dim() - 1), appended);
    mask = cat({mask, zeros(shape, {.dtype = mask.dtype(), .device = mask.device()})}, -1);
  }
  if (mask.dtype() == DType::Bool) {
    masks.attn_mask = masks.attn_mask.defined() ? masks.attn_mask & ~mask : ~mask;
  } else {
    masks.bias = masks.bias.defined() ? masks.bias + mask : mask;
  }
}

}  // namespace

MultiheadAttention::MultiheadAttention(int64_t embed_dim, int64_t num_heads,
                                       const MultiheadAttentionOptions& options)
    : in_proj_weight(parameter("in_proj_weight", packed_weight(embed_dim, num_heads, options))),
      q_proj_weight(parameter("q_proj_weight", separate_weight(kQuery, embed_dim, options))),
      k_proj_weight(parameter("k_proj_weight", separate_weight(kKey, embed_dim, options))),
      v_proj_weight(parameter("v_proj_weight", separate_weight(kValue, embed_dim, options))),
      in_proj_bias(parameter("in_proj_bias", options.bias ? zeros(3 * embed_dim) : Tensor())),
      bias_k(parameter("bias_k", appended_row(embed_dim, options))),
      bias_v(parameter("bias_v", appended_row(embed_dim, options))),
      out_proj(child("out_proj", Linear(embed_dim, embed_dim, {.bias = options.bias}))),
      embed_dim_(embed_dim),
      num_heads_(num_heads),
      options_(options) {
  if (options.bias) init::constant_(out_proj.bias, 0);
}

void MultiheadAttention::check(const Tensor& query, const Tensor& key, const Tensor& value,
                               const MultiheadAttentionCallOptions& options) const {
  const int64_t kdim = input_width(kKey, embed_dim_, options_);
  const int64_t vdim = input_width(kValue, embed_dim_, options_);
  const bool batched = query.dim() == 3;
  const int along = batched && options_.batch_first ? 1 : 0;
  const bool fits = (batched || query.dim() == 2) && key.dim() == query.dim() &&
                    query.size(-1) == embed_dim_ && key.size(-1) == kdim &&
                    value.shape() == join(part(key.shape(), 0, key.dim() - 1), vdim) &&
                    (!batched || key.size(1 - along) == query.size(1 - along));
  if (!fits) {
    const auto form = [&](const char* length, int64_t width) {
      return options_.batch_first ? concat("[N, ", length, ", ", width, "]")
                                  : concat("[", length, ", N, ", width, "]");
    };
    fail(kOp, ": the query, key and value must be ", form("L", embed_dim_), ", ", form("S", kdim), " and ",
         form("S", vdim), ", or all without N; got ", query.shape(), ", ", key.shape(), " and ",
         value.shape());
  }
  const int64_t batch = batched ? query.size(1 - along) : 1;
  const Shape scores{query.size(along), key.size(along)};
  check_shape(kOp, "key_padding_mask", options.key_padding_mask,
              batched ? Shape{batch, scores[1]} : scores[1]);
  const bool per_head = options.attn_mask.defined() && options.attn_mask.dim() > 2;
  check_shape(kOp, "attn_mask", options.attn_mask, per_head ? join(batch * num_heads_, scores) : scores);
  for (const Tensor* mask : {&options.key_padding_mask, &options.attn_mask}) {
    check_same_device(kOp, query, *mask);
    if (mask->defined() && mask->dtype() != DType::Bool && !is_floating_point(mask->dtype()))
      fail(kOp, ": a mask must be bool (true hides a key) or floating-point, got ", mask->dtype());
  }
}

/// Projects an input, and splits it into [N, heads, length, embed_dim / heads].
Tensor MultiheadAttention::heads(int which, const Tensor& x) const {
  // Autocast keeps a 16-bit copy of a whole parameter, but not of a slice.
  const auto third = [&](const Tensor& packed) {
    return packed.defined() ? autocast_narrow(packed).slice(0, which * embed_dim_, (which + 1) * embed_dim_)
                            : packed;
  };
  const Tensor& separate = which == kQuery ? q_proj_weight : which == kKey ? k_proj_weight : v_proj_weight;
  Tensor y = linear(x, separate.defined() ? separate : third(in_proj_weight), third(in_proj_bias));
  y = y.dim() == 2 ? y.unsqueeze(0) : options_.batch_first ? y : y.transpose(0, 1);
  if (which != kQuery) {
    const Shape row{y.size(0), 1, embed_dim_};
    if (options_.add_bias_kv) y = cat({y, (which == kKey ? bias_k : bias_v).to(y.dtype()).expand(row)}, 1);
    if (options_.add_zero_attn) y = cat({y, zeros(row, {.dtype = y.dtype(), .device = y.device()})}, 1);
  }
  return y.view({y.size(0), y.size(1), num_heads_, embed_dim_ / num_heads_}).transpose(1, 2);
}

AttentionResult MultiheadAttention::operator()(const Tensor& query, const Tensor& key, const Tensor& value,
                                               const MultiheadAttentionCallOptions& options) const {
  check(query, key, value, options);
  const Tensor q = heads(kQuery, query);
  const Tensor k = heads(kKey, key);
  const Tensor v = heads(kValue, value);
  const int64_t appended = int64_t{options_.add_bias_kv} + int64_t{options_.add_zero_attn};
  const int64_t batch = q.size(0);
  const int64_t queries = q.size(2);
  const int64_t keys = k.size(2) - appended;

  AttentionOptions masks{.dropout_p = is_training() ? options_.dropout : 0,
                         .is_causal = options.is_causal && appended == 0};
  if (options.is_causal && appended > 0) {
    const auto positions = [&](int64_t count) { return arange(0, count, 1, {.device = q.device()}); };
    add_mask(masks, positions(keys) > positions(queries).unsqueeze(1), appended);
  }
  if (const Tensor& mask = options.attn_mask; mask.defined())
    add_mask(masks, mask.dim() == 2 ? mask : mask.reshape({batch, num_heads_, queries, keys}), appended);
  if (options.key_padding_mask.defined())
    add_mask(masks, options.key_padding_mask.reshape({batch, 1, 1, keys}), appended);

  const Attended attended = attend(kOp, q, k, v, masks, options.need_weights);
  const Dims order = options_.batch_first ? Dims{0, 2, 1, 3} : Dims{2, 0, 1, 3};
  AttentionResult result{.output = out_proj(attended.output.permute(order).reshape(query.shape())),
                         .weights = {}};
  result.output = hooked(query, result.output);
  if (!options.need_weights) return result;
  result.weights = options.average_attn_weights ? attended.weights.mean(1) : attended.weights;
  if (query.dim() == 2) result.weights = result.weights.squeeze(0);
  return result;
}

}  // namespace lockstep::nn
