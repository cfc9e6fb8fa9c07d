#include "tasks.h"

#include <iostream>

#include "common/fail.h"

namespace t5 {

using namespace lockstep;

namespace {

/// Release 0.1.0 wrote "tokens" for "ids". Its SentencePiece broke ties otherwise, so its checksum may
/// differ.
bool is_of_sentencepiece(const std::string& saved, const std::string& wanted) {
  const size_t word = wanted.rfind("ids have");
  if (word == wanted.npos || !saved.starts_with(wanted.substr(0, word) + "tokens have")) return false;
  if (!saved.ends_with(wanted.substr(word + 3))) std::cerr << kOtherIdsNotice;
  return true;
}

}  // namespace

samples::RunResult train(training::Accelerator& accelerator, const Pairs& pairs,
                         const samples::RunSettings& run, const TrainSettings& settings) {
  TextModel loaded = run.model.empty() ? TextModel{Model(settings.architecture)} : load_folder(run.model);
  Model& model = loaded.model;
  if (settings.freeze_encoder) model.encoder.freeze();
  model.encoder.checkpoint_activations = model.decoder.checkpoint_activations =
      settings.checkpoint_activations;
  const auto examples = std::make_shared<const Examples>(pairs, loaded.tokenizer, settings.limits);
  const auto describe = [&](const samples::Indices& trained) {
    return samples::joined("the encoder ", settings.freeze_encoder ? "frozen" : "trained", ", and ",
                           trained.size(), " pairs whose ", run.model.empty() ? "tokens" : "ids",
                           " have the checksum ", std::hex, examples->checksum(trained));
  };
  const samples::Task task = {.trained = model,
                              .data = examples,
                              .loader = {.collate_fn = collate},
                              .loss = [&](const data::Batch& batch) { return batch_loss(model, batch); },
                              .default_lr = run.model.empty() ? 1e-3 : 3e-4,
                              .noun = "pairs",
                              .notice = examples->truncation_report,
                              .logged = {{"freeze_encoder", settings.freeze_encoder}},
                              .describe = describe,
                              .is_older_form = is_of_sentencepiece,
                              .save = [&](const std::filesystem::path& out) { save_folder(loaded, out); }};
  return samples::fine_tune(accelerator, task, run);
}

samples::Loss batch_loss(const Model& model, const data::Batch& batch) {
  return {model.loss(batch[0], batch[1], batch[2]), (batch[2] != kIgnored).sum()};
}

std::vector<Ids> generate(const Model& model, const std::vector<Ids>& sources, int64_t max_tokens,
                          const Ids& ends) {
  const NoGrad no_grad;
  const Device device = model.shared.weight.device();
  std::vector<data::Sample> rows;
  rows.reserve(sources.size());
  for (const Ids& source : sources) rows.push_back({tensor(source), tensor({kEnd})});
  const std::vector<Tensor> batch = collate(rows);
  const Context encoded = model.encode(batch[0].to(device), batch[1].to(device));
  const auto next = [&](const Tensor& ids, const Tensor& /*mask*/, hub::DynamicCache& cache) {
    return model.decode(ids, encoded, &cache).select(1, -1);
  };
  return hub::generate(next, std::vector(sources.size(), Ids{kPad}), device,
                       {.max_new_tokens = max_tokens, .eos_token_id = ends});
}

}  // namespace t5
