#pragma once

#include <filesystem>

#include <lockstep/nn/module.h>

namespace lockstep::detail {
class LoraAdapter;
}

namespace lockstep::hub {

/// The names and defaults are PEFT's.
struct LoraConfig {
  int64_t r = 8;
  double lora_alpha = 8;
  double lora_dropout = 0;
  /// The last parts of the paths of `nn::Linear` layers, such as "q_proj" or "attn.c_proj". By default all
  /// such layers but "lm_head".
  std::vector<std::string> target_modules = {};
  /// Scales by alpha / sqrt(r) instead of alpha / r.
  bool use_rslora = false;
  // These are only saved, for PEFT.
  std::string base_model_name_or_path = {};
  std::string task_type = {};   ///< such as "CAUSAL_LM"
  bool fan_in_fan_out = false;  ///< the base's files hold the layers transposed, as GPT-2's do
};

/// Low-rank adapters on a model's linear layers, each of which then gives `W x + B A x * alpha / r`. The
/// model is frozen, and may be in bf16; the adapters are f32. This module holds only them, so it is what you
/// optimize, prepare and move, and saves and all-reduces carry nothing of the model.
///
/// The adapters are forward hooks: they act while this object lives, and only where the model calls a layer,
/// not where it uses the layer's `weight` itself.
class Lora : public nn::Module {
 public:
  /// New adapters, which change nothing until they are trained, on the layers' devices.
  explicit Lora(nn::Module& model, const LoraConfig& config = {});
  /// Those of a PEFT folder, in eval mode. A setting that changes the arithmetic and is not in `LoraConfig`
  /// is an error that names it.
  static Lora from_pretrained(nn::Module& model, const std::filesystem::path& folder);

  const LoraConfig& config() const { return config_; }
  /// Writes adapter_config.json and adapter_model.safetensors into `folder`, which it creates.
  void save_pretrained(const std::filesystem::path& folder) const;
  /// Adds the adapters to the model's weights, rounded to their dtype, and takes them off. The model stays
  /// frozen.
  void merge_and_unload();

 private:
  Lora(nn::Module& model, LoraConfig config, const StateDict* stored);

  LoraConfig config_;
  std::map<std::string, detail::LoraAdapter*> adapters_;  ///< by their layers' paths
};

}  // namespace lockstep::hub
