// Fine-tunes, scores and runs timm's ResNets. The model is in resnet.h.

#include <algorithm>
#include <iostream>

#include "common/commands.h"
#include "common/fail.h"
#include "common/lines.h"
#include "folder.h"

using namespace lockstep;
namespace fs = std::filesystem;
using samples::fail;
using samples::joined;
using samples::require;

namespace {

constexpr const char* kUsage = R"(Fine-tunes, scores and runs timm's ResNets.
Usage:
  image_classifier train --model DIR --data DIR --out DIR [OPTIONS]
  image_classifier score --model DIR --data DIR [OPTIONS]
  image_classifier predict --model DIR [OPTIONS] <PATHS
)";

/// The flags that name the images.
struct Data {
  explicit Data(samples::Flags& flags) {
    flags.add("data", folder, "A folder with a subfolder of JPEG or PNG files for each class");
    flags.add("workers", workers, "Threads per rank that decode images");
  }

  data::ImageFolder list() const {
    require("--data", folder);
    return data::ImageFolder(folder);
  }

  data::DataLoaderOptions loader(int64_t batch_size = 1) const {
    return {.batch_size = batch_size, .num_workers = static_cast<int>(std::min<int64_t>(workers, 256))};
  }

  fs::path folder;
  int64_t workers = 2;
};

/// A folder's images, with each class numbered as the model numbers it.
class Images : public data::Dataset {
 public:
  Images(data::ImageFolder folder, const std::vector<std::string>& labels,
         const data::ImageTransform& transform)
      : folder_(std::move(folder)), transform_(transform) {
    for (const std::string& name : folder_.classes()) {
      labels_.push_back(std::ranges::find(labels, name) - labels.begin());
      if (labels_.back() == std::ssize(labels))
        fail("the model has no class '", name, "'; its first is '", labels[0], "'");
    }
  }

  int64_t size() const override { return folder_.size(); }
  data::Sample get(int64_t index) const override {
    const data::Sample sample = folder_.get(index);
    return {transform_(sample[0]), tensor(labels_[sample[1].item<int64_t>()])};
  }

 private:
  data::ImageFolder folder_;
  data::ImageTransform transform_;
  std::vector<int64_t> labels_;
};

/// Of the files' names within the folder and of their sizes, so that the folder may move; and of the model's
/// configuration.
uint64_t checksum(const data::ImageFolder& images, const fs::path& root, const fs::path& model) {
  samples::Checksum sum;
  sum.add_file(model / "config.json");
  for (const auto& [file, label] : images.samples()) {
    for (const char byte : fs::path(file).lexically_relative(root).string()) sum.add(byte);
    sum.add(static_cast<int64_t>(fs::file_size(file)));
  }
  return sum.value;
}

int train(int argc, char** argv) {
  std::optional<int64_t> image_size;
  bool freeze_backbone = false;
  double min_crop = 0.35;
  double hflip = 0.5;
  samples::Flags flags("image_classifier train",
                       "Fine-tunes a ResNet, with a new head unless it has the folder's classes.");
  Data data(flags);
  samples::TrainCommand command(flags, "images", "0.0003, or 0.001 for the head alone", /*batch_size=*/32);
  flags.add("freeze-backbone", freeze_backbone, "Train only the head");
  flags.add("image-size", image_size, "The side of the model's input; by default the folder's", 1);
  flags.add("min-crop", min_crop, "The least share of an image's area that a random crop keeps");
  flags.add("hflip", hflip, "The probability of a flip from left to right");

  const auto run = [&](training::Accelerator& accelerator) {
    require("--model", command.settings.model);
    const data::ImageFolder images = data.list();
    if (images.classes().size() < 2)
      fail(data.folder.string(), " has only one class, '", images.classes()[0],
           "'; name the folder that holds them all");
    resnet::Classifier loaded = resnet::load_folder(command.settings.model, images.classes());
    if (freeze_backbone) loaded.model.freeze_backbone();
    loaded.transform.size = image_size.value_or(loaded.transform.size);
    data::ImageTransform augmentation = loaded.transform;
    augmentation.is_training = true;
    augmentation.scale = {min_crop, 1};
    augmentation.hflip = hflip;

    const auto describe = [&](const samples::Indices& trained) {
      return joined("the backbone ", freeze_backbone ? "frozen" : "trained", ", crops from ", min_crop,
                    " at size ", augmentation.size, ", flips at ", hflip, ", and ", trained.size(),
                    " images, which with the configuration have the checksum ", std::hex,
                    checksum(images, data.folder, command.settings.model));
    };
    const samples::Task task = {
        .trained = loaded.model,
        .data = std::make_shared<Images>(images, loaded.labels, augmentation),
        .plain_data = std::make_shared<Images>(images, loaded.labels, loaded.transform),
        .loader = data.loader(),
        // The last stage then sees one pixel, which is too few for batch norm.
        .needs_two_samples = augmentation.size <= 32 && !freeze_backbone,
        .loss =
            [&](const data::Batch& batch) {
              return samples::Loss{cross_entropy(loaded.model(batch[0]), batch[1]), batch.size()};
            },
        .default_lr = freeze_backbone ? 1e-3 : 3e-4,
        .noun = "images",
        .notice =
            joined("Classes: ", loaded.labels.size(), loaded.has_new_head ? ", with a new head.\n" : ".\n"),
        .logged = {{"freeze_backbone", freeze_backbone}, {"image_size", augmentation.size}},
        .describe = describe,
        .save = [&](const fs::path& out) { loaded.save(out); }};
    return samples::fine_tune(accelerator, task, command.settings);
  };
  return flags.run(argc, argv, [&] { return command.run(run); });
}

int score(int argc, char** argv) {
  fs::path folder;
  training::AcceleratorOptions options;
  int64_t batch_size = 32;
  samples::Flags flags("image_classifier score",
                       "Prints the accuracy, and then the mean loss on its last line.");
  samples::add_model_flags(flags, folder, options);
  Data data(flags);
  flags.add("batch-size", batch_size, "Images per rank at a time", 1);

  return flags.run(argc, argv, [&] {
    require("--model", folder);
    const training::Accelerator accelerator(options);
    resnet::Classifier loaded = resnet::load_folder(folder);
    loaded.model.to(accelerator.device());
    training::Metric accuracy(accelerator.group());
    const auto images = std::make_shared<Images>(data.list(), loaded.labels, loaded.transform);
    const auto [loss, count] =
        samples::score(accelerator, images, data.loader(batch_size), [&](const data::Batch& batch) {
          const Tensor logits = loaded.model(batch[0]);
          accuracy.add(logits.argmax(1) == batch[1]);
          return samples::Loss{cross_entropy(logits, batch[1]), batch.size()};
        });
    samples::print_score(accelerator,
                         joined("Images: ", count, ". Accuracy: ", accuracy.compute(), ". Mean loss:"), loss);
    return 0;
  });
}

int predict(int argc, char** argv) {
  fs::path folder;
  training::AcceleratorOptions options = {.group = dist::ProcessGroup()};
  int64_t top_k = 1;
  samples::Flags flags("image_classifier predict",
                       "For the image that each line of standard input names, prints the likeliest class and "
                       "its probability, with a tab between.");
  samples::add_model_flags(flags, folder, options);
  flags.add("top-k", top_k, "Classes to print on each line", 1);

  return flags.run(argc, argv, [&] {
    require("--model", folder);
    const training::Accelerator accelerator(options);
    resnet::Classifier loaded = resnet::load_folder(folder);
    loaded.model.to(accelerator.device());
    const NoGrad no_grad;
    const auto autocast = accelerator.autocast();
    for (samples::LineReader lines(std::cin); const std::optional<std::string> path = lines.next();) {
      std::string line;
      if (!path->empty()) {
        const Tensor logits =
            loaded.model(loaded.transform(data::read_image(*path)).unsqueeze(0).to(accelerator.device()))[0];
        if (!isfinite(logits).all().item<bool>())
          fail("the model's output for ", *path, " is not finite; in fp16, try bf16");
        const auto [shares, classes] =
            topk(softmax(logits.to(DType::F32), 0), std::min(top_k, logits.numel()));
        for (int64_t i = 0; i < shares.numel(); ++i)
          line += joined(i == 0 ? "" : "\t", samples::on_one_line(loaded.labels[classes[i].item<int64_t>()]),
                         '\t', shares[i].item());
      }
      if (!(std::cout << line << std::endl)) fail("cannot write the output");
    }
    return 0;
  });
}

}  // namespace

int main(int argc, char** argv) {
  return samples::run_command(argc, argv, "image_classifier", kUsage,
                              {{"train", train}, {"score", score}, {"predict", predict}});
}
