#include <algorithm>

#include <lockstep/hub/text/added_tokens.h>
#include <lockstep/hub/text/unicode.h>

namespace lockstep::detail {
namespace {

bool touches_a_word(std::string_view before, std::string_view after) {
  return (!before.empty() && is_word_character(take_last_character(before))) ||
         (!after.empty() && is_word_character(take_character(after)));
}

}  // namespace

void AddedTokens::add(const Json& description, const Json& id, const Vocabulary& vocabulary,
                      const Normalizer& normalizer) {
  const Json& written = description.is_object() ? member(description, "content") : description;
  if (!written.is_string()) fail("the added token ", shown(description), " is not text");
  if (!id.is_null() && !id.is_number_integer())
    fail("the added token ", shown(written), " has the id ", shown(id));
  const std::string content = written;
  if (content.empty()) return;

  const int32_t known = find(content) != kNoToken ? find(content) : vocabulary.find(content);
  const int64_t number = !id.is_null()       ? id.get<int64_t>()
                         : known != kNoToken ? known
                                             : std::max(vocabulary.size(), size());
  if (known != kNoToken && known != number)
    fail("the added token ", shown(written), " has the id ", number, ", but its own is ", known);
  if (known == kNoToken && !(vocabulary.token(number).empty() && contents_.token(number).empty()))
    fail("the added token ", shown(written), " has the id ", number, ", which belongs to another");
  if (tokens_.contains(number)) return;

  contents_.add(content, number);
  const bool special = member_or(description, "special", !description.contains("special") && id.is_null());
  const bool is_normalized = member_or(description, "normalized", !special);
  const Token& token = tokens_[number] = {.text = is_normalized ? normalizer(content) : content,
                                          .special = special,
                                          .single_word = member_or(description, "single_word", false),
                                          .lstrip = member_or(description, "lstrip", false),
                                          .rstrip = member_or(description, "rstrip", false)};
  trees_[is_normalized ? 1 : 0].add(token.text, static_cast<int32_t>(number));
}

bool AddedTokens::split(std::string_view text, bool is_normalized, bool is_first, TokenIds& ids,
                        const TakeWord& take) const {
  size_t done = 0;
  for (size_t at = 0, length = 0; at < text.size(); at = std::max(at + length, done)) {
    int32_t id = kNoToken;
    length = 1;
    trees_[is_normalized ? 1 : 0].for_each_prefix(text.substr(at), [&](size_t size, int32_t found) {
      length = size;
      id = found;
    });
    if (id == kNoToken) continue;
    const Token& token = tokens_.at(id);
    const std::string_view after = text.substr(at + length);
    if (token.single_word && touches_a_word(text.substr(0, at), after)) continue;

    std::string_view before = text.substr(done, at - done);
    if (token.lstrip) before = without_trailing_space(before);
    if (!before.empty() && !take(before, is_first && done == 0)) return false;
    ids.push_back(id);
    done = text.size() - (token.rstrip ? without_leading_space(after) : after).size();
  }
  return done == text.size() || take(text.substr(done), is_first && done == 0);
}

}  // namespace lockstep::detail
