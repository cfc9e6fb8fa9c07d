#include <algorithm>
#include <cmath>
#include <set>

#include <lockstep/core/elementwise.h>
#include <lockstep/core/io/files.h>
#include <lockstep/core/matmul.h>
#include <lockstep/core/ops/autocast.h>
#include <lockstep/core/random.h>
#include <lockstep/core/safetensors.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/hub/config.h>
#include <lockstep/hub/folder/json_file.h>
#include <lockstep/hub/lora.h>
#include <lockstep/nn/init.h>
#include <lockstep/nn/linear.h>

namespace lockstep {

/// Once `attach` has been called it must stay in place, as a module's child does.
class detail::LoraAdapter : public nn::Module {
 public:
  LoraAdapter(const nn::Linear& layer, const hub::LoraConfig& config)
      : down(child("lora_A", nn::Linear(layer.weight.size(1), config.r, {.bias = false})).weight),
        up(parameter("lora_B", zeros({layer.weight.size(0), config.r}))),
        base(layer.weight),
        scale_(config.lora_alpha / std::pow(config.r, config.use_rslora ? 0.5 : 1)),
        dropout_(config.lora_dropout) {
    to(base.device());
  }
  LoraAdapter(LoraAdapter&&) = default;
  ~LoraAdapter() override { hook_.remove(); }

  void attach(nn::Linear& layer) {
    hook_ = layer.register_forward_hook([this](const Tensor& x, const Tensor& y) {
      // Without autocast, a 16-bit model's input has to meet the adapter in f32.
      const Tensor input = autocast_narrowed(down.dtype()) == down.dtype() ? x.to(down.dtype()) : x;
      return y + linear(linear(dropout(input, dropout_, is_training()), down) * scale_, up).to(y.dtype());
    });
  }

  void merge() {
    if (std::exchange(is_merged_, true)) return;
    const auto modes = plain_modes();
    base.detach().copy_(base.detach() + (matmul(up.detach(), down.detach()) * scale_).to(base.device()));
    hook_.remove();
  }

  Tensor& down;
  Tensor& up;
  const Tensor base;

 private:
  double scale_;
  double dropout_;
  bool is_merged_ = false;
  nn::RemovableHandle hook_;
};

namespace hub {

using namespace detail;

namespace {

constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr const char* kAdapterWeights = "adapter_model.safetensors";
constexpr int64_t kLargestRank = 1 << 16;

std::string stored_name(const std::string& path, char matrix) {
  return concat("base_model.model.", path, ".lora_", matrix, ".weight");
}

bool is_named(const std::string& path, const std::string& target) {
  return path == target || path.ends_with("." + target);
}

/// The layers that a file has adapters for, or else those that the configuration names.
std::map<std::string, nn::Linear*> adapted_layers(nn::Module& model, const LoraConfig& config,
                                                  const StateDict* stored) {
  std::map<std::string, nn::Linear*> layers;
  std::set<std::string> unused(config.target_modules.begin(), config.target_modules.end());
  for (const auto& [path, module] : model.named_modules()) {
    auto* layer = dynamic_cast<nn::Linear*>(module);
    if (layer == nullptr) continue;
    bool is_wanted = config.target_modules.empty() && !is_named(path, "lm_head");
    for (const std::string& target : config.target_modules) {
      if (!is_named(path, target)) continue;
      is_wanted = true;
      unused.erase(target);
    }
    if (stored != nullptr ? stored->contains(stored_name(path, 'A')) : is_wanted) layers[path] = layer;
  }
  if (!unused.empty())
    fail("Lora: target_modules has '", *unused.begin(), "', but no Linear layer's path ends so");
  if (layers.empty() && stored == nullptr) fail("Lora: the model has no Linear layer to adapt");
  return layers;
}

/// PEFT gains options with each release, and all are off by default. So whatever is on, and is not known to
/// be either supported or harmless, is refused.
void refuse_other_methods(const JsonFile& file) {
  const std::set<std::string> known = {"r",
                                       "lora_alpha",
                                       "lora_dropout",
                                       "use_rslora",
                                       "target_modules",
                                       "exclude_modules",
                                       "layers_to_transform",
                                       "layers_pattern",
                                       "base_model_name_or_path",
                                       "task_type",
                                       "fan_in_fan_out",
                                       "peft_type",
                                       "peft_version",
                                       "revision",
                                       "auto_mapping",
                                       "inference_mode",
                                       "megatron_core",
                                       "qalora_group_size",
                                       "runtime_config"};
  for (const auto& [key, value] : file.root.items()) {
    const bool is_off = value.empty() || value == false || value == "none";
    // The other initialisations also change the base model.
    const bool is_plain_start = key == "init_lora_weights" && (value == true || value == "gaussian");
    if (!is_off && !is_plain_start && !known.contains(key))
      fail(file.name, " sets ", key, " to ", shown(value), ", which is not supported");
  }
}

}  // namespace

Lora::Lora(nn::Module& model, const LoraConfig& config) : Lora(model, config, nullptr) {}

Lora::Lora(nn::Module& model, LoraConfig config, const StateDict* stored) : config_(std::move(config)) {
  if (config_.r < 1 || config_.r > kLargestRank || !std::isfinite(config_.lora_alpha))
    fail("Lora: r must be from 1 to ", kLargestRank, " and lora_alpha finite, got ", config_.r, " and ",
         config_.lora_alpha);
  check_probability("Lora", "lora_dropout", config_.lora_dropout);
  const auto layers = adapted_layers(model, config_, stored);
  std::map<const void*, int> uses;
  for (const auto& [name, tensor] : model.state_dict()) ++uses[tensor.const_data_ptr()];

  StateDict matrices;
  for (const auto& [path, layer] : layers) {
    if (uses[layer->weight.const_data_ptr()] > 1)
      fail("Lora: the weight of ", path, " is tied to another, which merging would change too");
    // A wrong rank must not get as far as taking all the memory there is.
    if (const std::string down = stored_name(path, 'A'); stored != nullptr)
      check_shape(kAdapterWeights, down.c_str(), stored->at(down), {config_.r, layer->weight.size(1)});
    std::string name = path.empty() ? "layer" : path;
    std::ranges::replace(name, '.', '/');
    LoraAdapter* adapter = adapters_[path] = &child(name, LoraAdapter(*layer, config_));
    adapter->attach(*layer);
    matrices[stored_name(path, 'A')] = adapter->down.detach();
    matrices[stored_name(path, 'B')] = adapter->up.detach();
  }
  if (stored != nullptr) {
    check_names(kAdapterWeights, *stored, matrices);
    for (const auto& [name, matrix] : matrices) {
      check_shape(kAdapterWeights, name.c_str(), stored->at(name), matrix.shape());
      if (!isfinite(matrix.copy_(stored->at(name))).all().item<bool>())
        fail(kAdapterWeights, ": ", name, " holds NaN or infinity");
    }
  }
  model.freeze();
}

Lora Lora::from_pretrained(nn::Module& model, const std::filesystem::path& folder) {
  const Config file(folder / kAdapterConfig);
  file.expect("peft_type", "LORA");
  refuse_other_methods(JsonFile(folder / kAdapterConfig));
  if (!is_present(folder / kAdapterWeights) && is_present(folder / "adapter_model.bin")) {
    fail(folder.string(), " has adapter_model.bin but no ", kAdapterWeights,
         ". Pickles can run code, and are not read. ",
         "Convert it in Python: load it with PeftModel.from_pretrained, and call save_pretrained(folder)");
  }
  const StateDict stored = load_safetensors(folder / kAdapterWeights);
  if (stored.empty()) fail((folder / kAdapterWeights).string(), " holds no adapter");
  const nn::SkipInit skip_init;
  Lora lora(model,
            {.r = file.integer("r", 8, 1, kLargestRank),
             .lora_alpha = file.get("lora_alpha", 8.0),
             .lora_dropout = file.number("lora_dropout", 0, 0, 1),
             .use_rslora = file.get("use_rslora", false),
             .base_model_name_or_path = file.get<std::string>("base_model_name_or_path"),
             .task_type = file.get<std::string>("task_type"),
             .fan_in_fan_out = file.get("fan_in_fan_out", false)},
            &stored);
  for (const auto& [path, adapter] : lora.adapters_) lora.config_.target_modules.push_back(path);
  lora.eval();
  return lora;
}

void Lora::save_pretrained(const std::filesystem::path& folder) const {
  StateDict matrices;
  std::vector<std::string> paths;
  for (const auto& [path, adapter] : adapters_) {
    matrices[stored_name(path, 'A')] = adapter->down;
    matrices[stored_name(path, 'B')] = adapter->up;
    paths.push_back(path);
  }
  Config file;
  file.set("peft_type", "LORA");
  file.set("r", config_.r);
  file.set("lora_alpha", config_.lora_alpha);
  file.set("lora_dropout", config_.lora_dropout);
  file.set("use_rslora", config_.use_rslora);
  file.set("target_modules", config_.target_modules.empty() ? paths : config_.target_modules);
  file.set("fan_in_fan_out", config_.fan_in_fan_out);
  if (!config_.task_type.empty()) file.set("task_type", config_.task_type);
  if (!config_.base_model_name_or_path.empty())
    file.set("base_model_name_or_path", config_.base_model_name_or_path);
  create_model_folder(folder);
  file.save(folder / kAdapterConfig);
  save_safetensors(matrices, folder / kAdapterWeights);
}

void Lora::merge_and_unload() {
  for (const auto& [path, adapter] : adapters_) adapter->merge();
}

}  // namespace hub
}  // namespace lockstep
