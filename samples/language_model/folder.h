// Language models as Hugging Face folders.
#pragma once

#include "model.h"

namespace lm {

struct TextModel {
  const Family& family;
  hub::Config config;
  std::unique_ptr<Model> model;
  hub::Tokenizer tokenizer = {};
  /// The tokens that end a text.
  std::vector<int64_t> ends = {};
  /// The folder of the whole model, if it has one.
  std::filesystem::path source = {};

  void save(const std::filesystem::path& folder) const;
};

/// A Llama of 0.9 million random parameters over bytes, which trains from scratch on a CPU.
TextModel small_byte_level_model();

struct Places {
  std::filesystem::path model;
  std::filesystem::path tokenizer;
  std::filesystem::path adapters = {};
};

/// A folder of LoRA adapters stands for the model that they were trained on, or for `base` if that is given.
Places locate(const std::filesystem::path& folder, const std::filesystem::path& base);

/// On the CPU and in eval mode, with its matrices in `dtype`. Adapters are merged into their model, in f32.
TextModel load_folder(const std::filesystem::path& folder, DType dtype = DType::F32,
                      const std::filesystem::path& base = {});

}  // namespace lm
