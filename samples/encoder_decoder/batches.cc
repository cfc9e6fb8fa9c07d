#include "batches.h"

#include <algorithm>

#include "files.h"
#include "model.h"

namespace t5 {

using namespace lockstep;

bool truncate(Ids& ids, int64_t limit) {
  if (limit < 1) fail("a limit on tokens must be at least 1, not ", limit);
  if (std::ssize(ids) <= limit) return false;
  ids.resize(limit);
  ids.back() = kEnd;
  return true;
}

void Examples::Texts::add(const std::string& text, const Tokenizer& tokenizer, int64_t limit) {
  Ids more = tokenizer.encode(text, limit);
  truncated += truncate(more, limit);
  ids.insert(ids.end(), more.begin(), more.end());
  ends.push_back(ids.size());
}

Tensor Examples::Texts::get(int64_t index) const {
  const size_t end = ends.at(index);
  return tensor(Ids(ids.data() + (index == 0 ? 0 : ends[index - 1]), ids.data() + end));
}

Examples::Examples(const Pairs& pairs, const Tokenizer& tokenizer, const Limits& limits) : limits_(limits) {
  for (const data::TextPair& pair : pairs) {
    sources_.add(pair.source, tokenizer, limits.source);
    targets_.add(pair.target, tokenizer, limits.target);
  }
}

data::Sample Examples::get(int64_t index) const { return {sources_.get(index), targets_.get(index)}; }

std::string Examples::truncation_report() const {
  if (sources_.truncated + targets_.truncated == 0) return {};
  std::ostringstream line;
  line << "Truncated " << sources_.truncated << " of " << size() << " sources to " << limits_.source
       << " tokens, and " << targets_.truncated << " of " << size() << " targets to " << limits_.target
       << ".\n";
  return line.str();
}

uint64_t Examples::checksum() const {
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a, on ids instead of bytes
  for (const auto* texts : {&sources_, &targets_}) {
    for (const int32_t id : texts->ids) hash = (hash ^ static_cast<uint64_t>(id)) * 0x100000001b3;
  }
  return hash;
}

Tensor padded(const std::vector<Ids>& rows, int64_t filler) {
  int64_t width = 0;
  for (const Ids& row : rows) width = std::max(width, std::ssize(row));
  std::vector<int64_t> values(rows.size() * width, filler);
  for (int64_t i = 0; i < std::ssize(rows); ++i) std::ranges::copy(rows[i], values.begin() + i * width);
  return tensor(values).view({std::ssize(rows), width});
}

Tensor mask_of(const std::vector<Ids>& rows) { return padded(rows, -1) >= 0; }

std::vector<Tensor> collate(const std::vector<data::Sample>& samples) {
  std::vector<Ids> sources;
  std::vector<Ids> targets;
  for (const data::Sample& sample : samples) {
    sources.push_back(sample[0].to_vector<int32_t>());
    targets.push_back(sample[1].to_vector<int32_t>());
  }
  return {padded(sources, kPad), mask_of(sources), padded(targets, kIgnored)};
}

Split hold_out(const Pairs& pairs, std::optional<int64_t> count) {
  const int64_t total = std::ssize(pairs);
  if (total == 0) fail("there are no pairs to train on");
  const int64_t wanted = count.value_or(std::min<int64_t>({(total + 9) / 10, 256, total - 1}));
  if (wanted < 0 || wanted >= total)
    fail("cannot hold out ", wanted, " of ", total, " pairs: at least one must be left to train on");

  const GeneratorGuard fixed{Generator(0)};
  const std::vector<int64_t> places = randperm(total).to_vector<int64_t>();
  Split split;
  for (int64_t i = 0; i < total; ++i)
    (places[i] < wanted ? split.held_out : split.training).push_back(pairs[i]);
  return split;
}

}  // namespace t5
