// GPT-2, under the names of `GPT2LMHeadModel`.

#include <cmath>

#include "model.h"

namespace lm {
namespace {

using namespace lockstep;

Sizes read_gpt2_sizes(const hub::Config& file) {
  const int64_t width = file.integer("n_embd", 768, 1, 1 << 16);
  const int64_t heads = file.integer("n_head", 12, 1, 1 << 12);
  if (width % heads != 0) file.refuse("n_embd", "a multiple of n_head");
  return {.vocabulary = file.integer("vocab_size", 50257, 1, 1 << 22),
          .context = file.integer("n_positions", 1024, 1, 1 << 17),
          .layers = file.integer("n_layer", 12, 1, 256),
          .width = width,
          .heads = heads,
          .key_value_heads = heads,
          .head_width = width / heads,
          .inner_width = file.integer("n_inner", 4 * width, 1, 1 << 20)};
}

using AddLayerNorm = AddNorm<nn::LayerNorm>;

AddLayerNorm make_layer_norm(const hub::Config& file, int64_t width) {
  return {width, file.number("layer_norm_epsilon", 1e-5, 0, 1)};
}

class Gpt2Block : public nn::Module {
 public:
  Gpt2Block(const hub::Config& file, const Sizes& s, DType dtype, int64_t index)
      : index_(index),
        heads_(s.heads),
        scale_((file.get("scale_attn_weights", true) ? 1 / std::sqrt(s.head_width) : 1) /
               (file.get("scale_attn_by_inverse_layer_idx", false) ? index + 1 : 1)),
        attention_dropout_(file.number("attn_pdrop", 0.1, 0, 1)),
        dropout_(file.number("resid_pdrop", 0.1, 0, 1)),
        activation_(samples::read_activation(file, "activation_function", "gelu_new")),
        ln_1_(child("ln_1", make_layer_norm(file, s.width))),
        qkv_(attn_.child("c_attn", make_linear(s.width, 3 * s.width, true, dtype))),
        out_(attn_.child("c_proj", make_linear(s.width, s.width, true, dtype))),
        ln_2_(child("ln_2", make_layer_norm(file, s.width))),
        up_(mlp_.child("c_fc", make_linear(s.width, s.inner_width, true, dtype))),
        down_(mlp_.child("c_proj", make_linear(s.inner_width, s.width, true, dtype))) {}

  Stream operator()(const Tensor& sum, const Tensor& branch, const Context& context) const {
    Stream stream = {sum, branch};
    const std::vector<Tensor> qkv = qkv_(ln_1_.add_and_normalize(stream)).chunk(3, -1);
    const Tensor mixed =
        attend(split_heads(qkv[0], heads_), split_heads(qkv[1], heads_), split_heads(qkv[2], heads_), context,
               index_, {.dropout_p = is_training() ? attention_dropout_ : 0, .scale = scale_});
    stream.branch = dropout(out_(mixed), dropout_, is_training());
    const Tensor inner = widen(ln_2_.add_and_normalize(stream));
    stream.branch = dropout(down_(inner), dropout_, is_training());
    return stream;
  }

 private:
  // The fused op only speeds up the bias's gradient, and would pass by a frozen layer's adapter.
  Tensor widen(const Tensor& x) const {
    if (activation_ != samples::Activation::GeluTanh || !up_.weight.requires_grad())
      return activate(activation_, up_(x));
    return linear_gelu(x, up_.weight, up_.bias, {.approximate = GeluApproximation::Tanh});
  }

  int64_t index_;
  int64_t heads_;
  double scale_;
  double attention_dropout_;
  double dropout_;
  samples::Activation activation_;
  samples::Group& attn_ = child("attn", samples::Group());
  samples::Group& mlp_ = child("mlp", samples::Group());
  AddLayerNorm& ln_1_;
  nn::Linear& qkv_;
  nn::Linear& out_;
  AddLayerNorm& ln_2_;
  nn::Linear& up_;
  nn::Linear& down_;
};

class Gpt2 : public Model {
 public:
  Gpt2(const hub::Config& file, DType dtype)
      : Model(read_gpt2_sizes(file), dtype),
        dropout_(file.number("embd_pdrop", 0.1, 0, 1)),
        norm_(body_.child("ln_f", make_layer_norm(file, sizes.width))) {
    file.expect("add_cross_attention", false);
    for (int64_t i = 0; i < sizes.layers; ++i) blocks_.append(Gpt2Block(file, sizes, dtype, i));
    add_head(tokens_, file.get("tie_word_embeddings", true));
  }

 private:
  Tensor hidden(const Tensor& ids, const Tensor& positions, Context context) const override {
    const Tensor x = tokens_(ids).to(DType::F32) + positions_(positions);
    Stream stream = run(blocks_, {dropout(x, dropout_, is_training())}, context);
    return norm_.add_and_normalize(stream);
  }

  double dropout_;
  samples::Group& body_ = child("transformer", samples::Group());
  nn::Embedding& tokens_ = body_.child("wte", make_table(sizes.vocabulary));
  nn::Embedding& positions_ = body_.child("wpe", make_table(sizes.context));
  nn::ModuleList<Gpt2Block>& blocks_ = body_.child("h", nn::ModuleList<Gpt2Block>());
  AddLayerNorm& norm_;
};

}  // namespace

const Family& gpt2() {
  static const Family family = {.architecture = "GPT2LMHeadModel",
                                .prefix = "transformer.",
                                .table = "transformer.wte.weight",
                                .files = {.transposed = {"c_attn.weight", "c_proj.weight", "c_fc.weight"}},
                                .read_sizes = read_gpt2_sizes,
                                .build = [](const hub::Config& file, DType dtype) -> std::unique_ptr<Model> {
                                  return std::make_unique<Gpt2>(file, dtype);
                                }};
  return family;
}

}  // namespace lm
