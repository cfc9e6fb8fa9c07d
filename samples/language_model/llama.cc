// Llama, under the names of `LlamaForCausalLM`.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "model.h"

namespace lm {
namespace {

using namespace lockstep;

Sizes read_llama_sizes(const hub::Config& file) {
  const int64_t width = file.integer("hidden_size", 4096, 1, 1 << 16);
  const int64_t heads = file.integer("num_attention_heads", 32, 1, 1 << 12);
  const Sizes sizes = {.vocabulary = file.integer("vocab_size", 32000, 1, 1 << 22),
                       .context = file.integer("max_position_embeddings", 2048, 1, 1 << 24),
                       .layers = file.integer("num_hidden_layers", 32, 1, 256),
                       .width = width,
                       .heads = heads,
                       .key_value_heads = file.integer("num_key_value_heads", heads, 1, heads),
                       .head_width = file.integer("head_dim", width / heads, 2, 1 << 12),
                       .inner_width = file.integer("intermediate_size", 11008, 1, 1 << 20)};
  if (heads % sizes.key_value_heads != 0)
    file.refuse("num_key_value_heads", "a divisor of num_attention_heads");
  if (sizes.head_width % 2 != 0) file.refuse("head_dim", "even");
  return sizes;
}

/// The angle by which each pair of a head's features turns from one position to the next.
std::vector<float> read_frequencies(const hub::Config& file, const Sizes& sizes) {
  // Since its version 5, `transformers` writes rope_parameters, and puts rope_theta there too.
  const std::string rope = file.contains("rope_scaling") ? "rope_scaling/" : "rope_parameters/";
  const std::string type = file.choice(rope + (file.contains(rope + "rope_type") ? "rope_type" : "type"),
                                       {"default", "linear", "llama3"});
  const double theta = file.number(rope + "rope_theta", file.number("rope_theta", 1e4, 1, 1e30), 1, 1e30);
  const double factor = type == "default" ? 1 : file.number(rope + "factor", 0, 1e-6, 1e6);
  for (const std::string& place : {rope, std::string()}) file.expect(place + "partial_rotary_factor", 1.0);
  file.expect("rope_interleaved", false);

  std::vector<float> frequencies;
  for (int64_t i = 0; i < sizes.head_width; i += 2) {
    // In f32, as the models were trained: at far positions the rounding shows.
    const double frequency =
        1 / std::pow(static_cast<float>(theta), static_cast<float>(i) / static_cast<float>(sizes.head_width));
    // Llama 3 slows only the pairs that turn few times within its first context, and blends over to the
    // others.
    double kept = 0;
    if (type == "llama3") {
      const double low = file.number(rope + "low_freq_factor", 0, 1e-6, 1e6);
      const double high = file.number(rope + "high_freq_factor", 0, low + 1e-6, 1e6);
      const int64_t first_context =
          file.integer(rope + "original_max_position_embeddings", sizes.context, 1, 1 << 24);
      kept = std::clamp((frequency * first_context / (2 * std::numbers::pi) - low) / (high - low), 0.0, 1.0);
    }
    frequencies.push_back(static_cast<float>(std::lerp(frequency / factor, frequency, kept)));
  }
  return frequencies;
}

using AddRmsNorm = AddNorm<nn::RMSNorm>;

AddRmsNorm make_rms_norm(const hub::Config& file, int64_t width) {
  return {width, file.number("rms_norm_eps", 1e-6, 0, 1)};
}

class LlamaBlock : public nn::Module {
 public:
  LlamaBlock(const hub::Config& file, const Sizes& s, DType dtype, int64_t index)
      : index_(index),
        sizes_(s),
        attention_bias_(file.get("attention_bias", false)),
        mlp_bias_(file.get("mlp_bias", false)),
        dropout_(file.number("attention_dropout", 0, 0, 1)),
        activation_(samples::read_activation(file, "hidden_act", "silu")),
        first_norm_(child("input_layernorm", make_rms_norm(file, s.width))),
        q_(attn_.child("q_proj", make_linear(s.width, s.heads * s.head_width, attention_bias_, dtype))),
        k_(attn_.child("k_proj",
                       make_linear(s.width, s.key_value_heads * s.head_width, attention_bias_, dtype))),
        v_(attn_.child("v_proj",
                       make_linear(s.width, s.key_value_heads * s.head_width, attention_bias_, dtype))),
        out_(attn_.child("o_proj", make_linear(s.heads * s.head_width, s.width, attention_bias_, dtype))),
        second_norm_(child("post_attention_layernorm", make_rms_norm(file, s.width))),
        gate_(mlp_.child("gate_proj", make_linear(s.width, s.inner_width, mlp_bias_, dtype))),
        up_(mlp_.child("up_proj", make_linear(s.width, s.inner_width, mlp_bias_, dtype))),
        down_(mlp_.child("down_proj", make_linear(s.inner_width, s.width, mlp_bias_, dtype))) {}

  Stream operator()(const Tensor& sum, const Tensor& branch, const Context& context) const {
    Stream stream = {sum, branch};
    Tensor x = first_norm_.add_and_normalize(stream);
    const Tensor query = rotary_embedding(split_heads(q_(x), sizes_.heads), context.cos, context.sin);
    const Tensor key = rotary_embedding(split_heads(k_(x), sizes_.key_value_heads), context.cos, context.sin);
    const Tensor value = split_heads(v_(x), sizes_.key_value_heads);
    stream.branch =
        out_(attend(query, key, value, context, index_, {.dropout_p = is_training() ? dropout_ : 0}));
    x = second_norm_.add_and_normalize(stream);
    const Tensor gate = activate(activation_, gate_(x));
    stream.branch = down_(gate * up_(x));
    return stream;
  }

 private:
  int64_t index_;
  Sizes sizes_;
  bool attention_bias_;
  bool mlp_bias_;
  double dropout_;
  samples::Activation activation_;
  samples::Group& attn_ = child("self_attn", samples::Group());
  samples::Group& mlp_ = child("mlp", samples::Group());
  AddRmsNorm& first_norm_;
  nn::Linear& q_;
  nn::Linear& k_;
  nn::Linear& v_;
  nn::Linear& out_;
  AddRmsNorm& second_norm_;
  nn::Linear& gate_;
  nn::Linear& up_;
  nn::Linear& down_;
};

class Llama : public Model {
 public:
  Llama(const hub::Config& file, DType dtype)
      : Model(read_llama_sizes(file), dtype),
        frequencies_(read_frequencies(file, sizes)),
        norm_(body_.child("norm", make_rms_norm(file, sizes.width))) {
    for (int64_t i = 0; i < sizes.layers; ++i) blocks_.append(LlamaBlock(file, sizes, dtype, i));
    add_head(tokens_, file.get("tie_word_embeddings", false));
  }

 private:
  Tensor hidden(const Tensor& ids, const Tensor& positions, Context context) const override {
    const Tensor angles =
        positions.unsqueeze(1).unsqueeze(-1) * tensor(frequencies_, {.device = ids.device()});
    context.cos = cos(angles);
    context.sin = sin(angles);
    Stream stream = run(blocks_, {tokens_(ids).to(DType::F32)}, context);
    return norm_.add_and_normalize(stream);
  }

  std::vector<float> frequencies_;
  samples::Group& body_ = child("model", samples::Group());
  nn::Embedding& tokens_ = body_.child("embed_tokens", make_table(sizes.vocabulary));
  nn::ModuleList<LlamaBlock>& blocks_ = body_.child("layers", nn::ModuleList<LlamaBlock>());
  AddRmsNorm& norm_;
};

}  // namespace

const Family& llama() {
  static const Family family = {.architecture = "LlamaForCausalLM",
                                .prefix = "model.",
                                .table = "model.embed_tokens.weight",
                                .files = {},
                                .read_sizes = read_llama_sizes,
                                .build = [](const hub::Config& file, DType dtype) -> std::unique_ptr<Model> {
                                  return std::make_unique<Llama>(file, dtype);
                                }};
  return family;
}

}  // namespace lm
