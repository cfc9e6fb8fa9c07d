// Times a LoRA step and tokenising, for compare_pretrained.py.

#include <iostream>

#include "common/flags.h"
#include "language_model/folder.h"
#include "timing.h"

using namespace lockstep;

int main(int argc, char** argv) {
  std::filesystem::path folder;
  std::filesystem::path texts;
  DType precision = DType::F32;
  samples::Flags flags(
      "pretrained", "Prints the milliseconds of a LoRA step on the CPU, or with --texts of tokenising them.");
  flags.add("model", folder, "A Hugging Face folder");
  flags.add("texts", texts, "JSON Lines");
  flags.add("precision", precision, "Of the frozen weights and the products");

  return flags.run(argc, argv, [&] {
    if (!texts.empty()) {
      const hub::Tokenizer tokenizer(folder);
      const std::vector<std::string> documents = hub::read_texts(texts);
      std::cout << bench::median_ms(Device::cpu(), {1, 3}, [&] {
        for (const std::string& document : documents) tokenizer.encode(document);
      });
      return 0;
    }
    const lm::TextModel loaded = lm::load_folder(folder, precision);
    const hub::Lora lora(*loaded.model, {.r = 8, .lora_alpha = 16});
    optim::AdamW optimizer(lora.parameters(), {.lr = 1e-4, .max_grad_norm = 1});
    const Tensor ids = randint(0, loaded.model->sizes.vocabulary, {2, 257});
    std::cout << bench::median_ms(Device::cpu(), {1, 3}, [&] {
      const amp::Autocast autocast(precision);
      optimizer.zero_grad();
      loaded.model->loss(ids.slice(1, 0, -1), ids.slice(1, 1)).backward();
      optimizer.step();
    });
    return 0;
  });
}
