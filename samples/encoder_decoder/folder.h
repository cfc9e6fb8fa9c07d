// T5 as a Hugging Face folder.
#pragma once

#include "model.h"

namespace t5 {

struct TextModel {
  Model model;
  hub::Tokenizer tokenizer = hub::Tokenizer::byt5();
  /// The config.json that it came from, whose other entries are written back.
  hub::Config source = {};
};

/// The model is f32, on the CPU, and in eval mode. Any architecture but T5 and mT5 is refused by name.
TextModel load_folder(const std::filesystem::path& folder);
void save_folder(const TextModel& text_model, const std::filesystem::path& folder);

}  // namespace t5
