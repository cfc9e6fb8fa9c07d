// A ResNet as timm's folder.
#pragma once

#include "resnet.h"

namespace resnet {

struct Classifier {
  ResNet model;
  /// How the model expects its images.
  lockstep::data::ImageTransform transform;
  /// The classes' names, or their numbers if the folder has none.
  std::vector<std::string> labels;
  lockstep::hub::Config config;
  bool has_new_head = false;

  void save(const std::filesystem::path& folder) const;
};

/// The model is f32, on the CPU, and in eval mode. With `classes` other than the folder's, its head is new.
Classifier load_folder(const std::filesystem::path& folder, const std::vector<std::string>& classes = {});

}  // namespace resnet
