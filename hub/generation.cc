#include <algorithm>
#include <cmath>

#include <lockstep/core/autograd.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/io/files.h>
#include <lockstep/core/random.h>
#include <lockstep/core/rearranging.h>
#include <lockstep/core/scans.h>
#include <lockstep/core/softmax.h>
#include <lockstep/core/sorting.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/hub/config.h>
#include <lockstep/hub/generation.h>

namespace lockstep::hub {

using detail::fail;

namespace {

using Rows = std::vector<std::vector<int64_t>>;

/// Writes `more` after the first `length` tokens of `room`, and returns them all.
Tensor append_tokens(Tensor& room, int64_t length, const Tensor& more) {
  const int64_t needed = length + more.size(2);
  if (!room.defined() || room.size(2) < needed) {
    const Tensor larger = empty({more.size(0), more.size(1), std::max(needed, 2 * length), more.size(3)},
                                {.dtype = more.dtype(), .device = more.device()});
    if (room.defined()) larger.slice(2, 0, length).copy_(room.slice(2, 0, length));
    room = larger;
  }
  room.slice(2, length, needed).copy_(more);
  return room.slice(2, 0, needed);
}

void check_generation(const Rows& prompts, const GenerationConfig& config) {
  if (config.max_new_tokens < 0)
    fail("generate: max_new_tokens cannot be negative, got ", config.max_new_tokens);
  if (config.do_sample && !(config.temperature > 0 && std::isfinite(config.temperature)))
    fail("generate: temperature must be above 0, got ", config.temperature);
  if (config.top_k < 0 || !(config.top_p > 0 && config.top_p <= 1))
    fail("generate: top_k cannot be negative, and top_p must be above 0 and at most 1, got ", config.top_k,
         " and ", config.top_p);
  for (size_t row = 0; row < prompts.size(); ++row) {
    if (prompts[row].empty() || *std::ranges::min_element(prompts[row]) < 0)
      fail("generate: prompt ", row, " needs at least one token, and no negative one");
  }
}

/// [batch, longest], with -1 in front of the shorter ones.
Tensor padded_in_front(const Rows& prompts, int64_t longest) {
  std::vector<int64_t> ids;
  for (const std::vector<int64_t>& prompt : prompts) {
    ids.insert(ids.end(), longest - prompt.size(), -1);
    ids.insert(ids.end(), prompt.begin(), prompt.end());
  }
  return tensor(ids).view({-1, longest});
}

/// [batch, 1]. The largest logit of each row is finite.
Tensor choose_tokens(const Tensor& logits, const GenerationConfig& config) {
  if (!config.do_sample) return logits.argmax(1, true);
  // From the largest, so that a small temperature cannot overflow.
  const Tensor scaled = (logits.to(DType::F64) - logits.amax(1, true)) / config.temperature;
  if (config.top_k == 0 && config.top_p == 1) return multinomial(softmax(scaled, 1), 1);
  const auto [best, tokens] =
      topk(scaled, config.top_k == 0 ? scaled.size(1) : std::min(config.top_k, scaled.size(1)));
  const Tensor shares = softmax(best, 1);
  return tokens.gather(1, multinomial(where(cumsum(shares, 1) - shares < config.top_p, shares, 0), 1));
}

}  // namespace

std::pair<Tensor, Tensor> DynamicCache::update(const Tensor& keys, const Tensor& values, int64_t layer) {
  Layer& held = layers_[layer];
  const auto continues = [](const Tensor& room, const Tensor& more) {
    return !room.defined() ||
           (room.size(0) == more.size(0) && room.size(1) == more.size(1) && room.size(3) == more.size(3));
  };
  if (keys.dim() != 4 || values.dim() != 4 || keys.size(2) != values.size(2) || !continues(held.keys, keys) ||
      !continues(held.values, values)) {
    fail(
        "DynamicCache::update: keys and values must be [batch, heads, tokens, features], and differ from the "
        "earlier ",
        "ones only in their tokens, got ", keys.shape(), " and ", values.shape());
  }
  std::pair all(append_tokens(held.keys, held.length, keys), append_tokens(held.values, held.length, values));
  held.length += keys.size(2);
  return all;
}

int64_t DynamicCache::get_seq_length(int64_t layer) const {
  return layers_.contains(layer) ? layers_.at(layer).length : 0;
}

std::vector<int64_t> read_eos_token_id(const std::filesystem::path& folder) {
  const std::filesystem::path own = folder / "generation_config.json";
  const Config generation = detail::is_present(own) ? Config(own) : Config();
  return (generation.contains("eos_token_id") ? generation : Config(folder / "config.json"))
      .get<std::vector<int64_t>>("eos_token_id");
}

Rows generate(const NextLogits& next_logits, const Rows& prompts, Device device,
              const GenerationConfig& config) {
  check_generation(prompts, config);
  if (prompts.empty()) return {};
  const NoGrad no_grad;
  const GeneratorGuard stream(config.seed ? Generator(*config.seed) : default_generator());

  Rows outputs(prompts.size());
  const auto goes_on = [&](size_t row) {
    const std::vector<int64_t>& output = outputs[row];
    return std::ssize(output) < config.max_new_tokens &&
           std::ssize(prompts[row]) + std::ssize(output) < config.max_length.value_or(INT64_MAX) &&
           (output.empty() || std::ranges::count(config.eos_token_id, output.back()) == 0);
  };
  std::vector<size_t> open;
  for (size_t row = 0; row < prompts.size(); ++row) {
    if (goes_on(row)) open.push_back(row);
  }

  const auto [shortest, longest] = std::ranges::minmax_element(prompts, {}, &std::vector<int64_t>::size);
  Tensor ids = padded_in_front(prompts, std::ssize(*longest)).to(device);
  Tensor mask = shortest->size() < longest->size() ? ids >= 0 : Tensor();
  ids = clamp(ids, 0, {});
  for (DynamicCache cache; !open.empty(); std::erase_if(open, std::not_fn(goes_on))) {
    const Tensor logits = next_logits(ids, mask, cache);
    if (logits.dim() != 2 || logits.size(0) != ids.size(0))
      fail("generate: the logits must be [", ids.size(0), ", vocabulary], got ", logits.shape());
    // One read from the device brings both the tokens and the check.
    const Tensor is_sound = isfinite(logits.amax(1, true));
    ids = choose_tokens(where(is_sound, logits, 0), config);
    const std::vector<int64_t> chosen = where(is_sound, ids, -1).to_vector<int64_t>();
    for (const size_t row : open) {
      if (chosen[row] < 0 && logits.dtype() == DType::F16)
        fail("generate: the model's activations overflowed fp16; use the precision bf16 or fp32");
      if (chosen[row] < 0) fail("generate: the model's output is not finite; its weights may have diverged");
      outputs[row].push_back(chosen[row]);
    }
    if (mask.defined()) mask = pad(mask, {0, 1}, {.value = 1});
  }
  return outputs;
}

}  // namespace lockstep::hub
