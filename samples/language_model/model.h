// What GPT-2 and Llama have in common. Their own layers are in gpt2.cc and llama.cc.
#pragma once

#include "common/layers.h"

namespace lm {

using lockstep::DType;
using lockstep::Tensor;
namespace hub = lockstep::hub;
namespace nn = lockstep::nn;

/// The label of a position that the loss leaves out.
constexpr int64_t kIgnored = -100;

struct Sizes {
  int64_t vocabulary;
  int64_t context;
  int64_t layers;
  int64_t width;
  int64_t heads;
  int64_t key_value_heads;
  int64_t head_width;
  int64_t inner_width;
};

/// What every block sees.
struct Context {
  /// [batch, 1, 1, keys]: false for padding. Undefined if there is none.
  Tensor mask = {};
  hub::DynamicCache* cache = nullptr;
  /// Of Llama's rotary angles.
  Tensor cos = {};
  Tensor sin = {};
};

/// The residual stream, and the last branch's output. The norm that follows adds the two in its own pass.
struct Stream {
  Tensor sum;
  Tensor branch = {};
};

/// A `LayerNorm` or `RMSNorm` that first adds the stream's branch to its sum.
template <class Norm>
class AddNorm : public Norm {
 public:
  AddNorm(int64_t width, double eps) : Norm(width, {.eps = eps}), eps_(eps) {}

  Tensor add_and_normalize(Stream& stream) const {
    if (!stream.branch.defined()) return (*this)(stream.sum);
    const Tensor& gain = this->weight;
    lockstep::AddNormResult result;
    if constexpr (std::is_same_v<Norm, nn::RMSNorm>) {
      result = add_rms_norm(stream.sum, stream.branch, gain.shape(), gain, eps_);
    } else {
      result = add_layer_norm(stream.sum, stream.branch, gain.shape(), gain, this->bias, eps_);
    }
    stream = {result.sum};
    return result.output;
  }

 private:
  double eps_;
};

class Model : public nn::Module {
 public:
  /// The mean cross-entropy over the labels that are not `kIgnored`. Both are [batch, tokens], and padded at
  /// the end.
  Tensor loss(const Tensor& ids, const Tensor& labels) const;
  /// A `hub::NextLogits`.
  Tensor next_logits(const Tensor& ids, const Tensor& attention_mask, hub::DynamicCache& cache) const;

  const Sizes sizes;
  /// Keeps only each block's input, and computes the rest again in backward.
  bool checkpoint_activations = false;

 protected:
  /// Matrices are held in `dtype`, each from the moment that it is made.
  Model(const Sizes& sizes, DType dtype) : sizes(sizes), dtype_(dtype) {}

  /// [batch, tokens, width], after the last norm. `positions` is [batch, tokens] or [1, tokens].
  virtual Tensor hidden(const Tensor& ids, const Tensor& positions, Context context) const = 0;

  nn::Embedding make_table(int64_t rows) const;
  /// Call it last, so that a tied table is saved under its own name.
  void add_head(const nn::Embedding& table, bool is_tied);

  template <class Block>
  Stream run(const nn::ModuleList<Block>& blocks, Stream stream, const Context& context) const {
    for (const Block& block : blocks)
      stream = checkpoint_activations ? lockstep::checkpoint(block, stream.sum, stream.branch, context)
                                      : block(stream.sum, stream.branch, context);
    return stream;
  }

  DType dtype_;

 private:
  nn::Linear* head_ = nullptr;
};

nn::Linear make_linear(int64_t in, int64_t out, bool has_bias, DType dtype);
/// From [batch, tokens, heads * width] to [batch, heads, tokens, width].
Tensor split_heads(const Tensor& x, int64_t heads);
/// Causal attention of a block, through the cache if there is one, with the heads merged again.
Tensor attend(const Tensor& query, Tensor key, Tensor value, const Context& context, int64_t block,
              lockstep::AttentionOptions options);

/// A family reads its sizes apart from the rest, so that they can be checked before a model takes any memory.
struct Family {
  const char* architecture;
  /// What the names of all weights but the head's start with.
  const char* prefix;
  /// The name of the tokens' embedding.
  const char* table;
  hub::WeightOptions files;
  Sizes (*read_sizes)(const hub::Config& file);
  /// With random weights. A setting that it lacks is refused by name.
  std::unique_ptr<Model> (*build)(const hub::Config& file, DType dtype);
};

const Family& gpt2();
const Family& llama();

}  // namespace lm
