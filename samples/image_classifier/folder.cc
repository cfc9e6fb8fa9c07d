#include "folder.h"

#include <algorithm>

namespace resnet {

using namespace lockstep;

namespace {

data::ImageTransform read_transform(const hub::Config& file) {
  const std::string section = "pretrained_cfg/";
  if (!file.contains("pretrained_cfg"))
    file.refuse("pretrained_cfg", "an object; save the model again with today's timm");
  file.expect(section + "crop_mode", "center");
  const std::vector<int64_t> size = file.get(section + "input_size", std::vector<int64_t>{3, 224, 224});
  if (size.size() != 3 || size[0] != 3 || size[1] != size[2])
    file.refuse(section + "input_size", "three square channels");
  const bool is_cubic = file.choice(section + "interpolation", {"bicubic", "bilinear"}) == "bicubic";
  data::ImageTransform transform = {
      .size = size[1],
      .crop_pct = file.number(section + "crop_pct", 0.875, 0.01, 1),
      .interpolation = is_cubic ? data::InterpolationMode::Bicubic : data::InterpolationMode::Bilinear};
  for (const auto& [key, channels] : {std::pair{"mean", &transform.mean}, {"std", &transform.std}}) {
    const std::vector<double> values =
        file.get(section + key, std::vector(channels->begin(), channels->end()));
    if (values.size() != 3) file.refuse(section + key, "three numbers");
    std::ranges::copy(values, channels->begin());
  }
  return transform;
}

std::vector<std::string> read_labels(const hub::Config& file) {
  const int64_t count = file.integer("num_classes", 1000, 0, 1 << 18);
  std::vector<std::string> labels = file.get<std::vector<std::string>>("label_names");
  if (!labels.empty() && std::ssize(labels) != count)
    file.refuse("label_names", "one name for each of num_classes");
  while (std::ssize(labels) < count) labels.push_back(std::to_string(labels.size()));
  return labels;
}

}  // namespace

Classifier load_folder(const std::filesystem::path& folder, const std::vector<std::string>& classes) {
  hub::Config file(folder / "config.json");
  const std::optional<Architecture> architecture = architecture_named(file.get<std::string>("architecture"));
  if (!architecture)
    file.refuse("architecture",
                "one of timm's plain ResNets, such as resnet18, resnet50d or resnext50_32x4d");
  for (const char* key : {"global_pool", "model_args/global_pool"}) file.expect(key, "avg");
  file.expect("model_args/in_chans", int64_t{3});
  for (const char* key : {"global_pool", "in_chans", "num_classes"})
    file.erase(std::string("model_args/") + key);
  if (file.contains("model_args"))
    file.refuse("model_args", "free of other options, which are not supported");
  const std::vector<std::string> own = read_labels(file);
  if (own.empty() && classes.empty()) file.refuse("num_classes", "at least 1");
  const bool keeps_head = classes.empty() || std::ranges::is_permutation(classes, own);
  const std::vector<std::string>& labels = keeps_head ? own : classes;
  hub::Weights weights(folder);

  const nn::SkipInit skip_init;
  Classifier loaded = {ResNet(*architecture, std::ssize(labels)), read_transform(file), labels, file,
                       !keeps_head};
  nn::Linear& head = *loaded.model.fc;
  if (keeps_head) {
    weights.load_into(loaded.model);
  } else {
    // The rest loads while the head has no tensors. It starts at zero, so that its first gradients spoil
    // nothing below.
    const Tensor weight = std::exchange(head.weight, {});
    const Tensor bias = std::exchange(head.bias, {});
    for (const char* name : {"fc.weight", "fc.bias"}) weights.erase(name);
    weights.load_into(loaded.model);
    head.weight = nn::init::zeros_(weight);
    head.bias = nn::init::zeros_(bias);
    loaded.config.erase("label_descriptions");
  }
  loaded.model.eval();
  return loaded;
}

void Classifier::save(const std::filesystem::path& folder) const {
  hub::Config file = config;
  for (const char* key : {"num_classes", "pretrained_cfg/num_classes"}) file.set(key, std::ssize(labels));
  file.set("label_names", labels);
  file.set("pretrained_cfg/input_size", std::vector<int64_t>{3, transform.size, transform.size});
  // They would make timm evaluate at the size that suited the first training.
  for (const char* key : {"pretrained_cfg/test_input_size", "pretrained_cfg/test_crop_pct"}) file.erase(key);
  hub::save_pretrained(model, file, folder);
}

}  // namespace resnet
