#include <map>

#include <lockstep/hub/text/stages.h>
#include <lockstep/hub/text/unicode.h>

namespace lockstep::detail {
namespace {

/// What becomes of the matches when a text is split at them.
enum class Matches { Removed, Isolated, Contiguous, MergedWithPrevious, MergedWithNext };

Matches behavior_of(const Json& description) {
  const std::map<std::string, Matches> known = {{"Removed", Matches::Removed},
                                                {"Isolated", Matches::Isolated},
                                                {"Contiguous", Matches::Contiguous},
                                                {"MergedWithPrevious", Matches::MergedWithPrevious},
                                                {"MergedWithNext", Matches::MergedWithNext}};
  const auto name = member_or<std::string>(description, "behavior", "Isolated");
  if (!known.contains(name)) fail("the behavior ", shown(name), " is not supported");
  return known.at(name);
}

bool joins(Matches behavior, bool previous_is_match, bool is_match) {
  if (behavior == Matches::Contiguous) return previous_is_match == is_match;
  if (behavior == Matches::MergedWithPrevious) return !previous_is_match && is_match;
  return behavior == Matches::MergedWithNext && previous_is_match && !is_match;
}

PreTokenizer splitter(const Pattern& pattern, Matches behavior, bool invert = false) {
  return [=](std::string_view text, bool is_first, const TakeWord& take) {
    std::string_view word = text.substr(0, 0);
    bool previous_is_match = false;
    const auto finish_word = [&] {
      return word.empty() || take(word, is_first && word.data() == text.data());
    };
    const auto add_span = [&](std::string_view span, bool is_match) {
      is_match = is_match != invert;
      if (joins(behavior, std::exchange(previous_is_match, is_match), is_match)) {
        word = {word.data(), word.size() + span.size()};
        return true;
      }
      const bool goes_on = finish_word();
      word = behavior == Matches::Removed && is_match ? std::string_view() : span;
      return goes_on;
    };
    return pattern.for_each_span(text, add_span) && finish_word();
  };
}

bool whole_text(std::string_view text, bool is_first, const TakeWord& take) { return take(text, is_first); }

PreTokenizer chained(const PreTokenizer& outer, const PreTokenizer& inner) {
  return [=](std::string_view text, bool is_first, const TakeWord& take) {
    return outer(text, is_first, [&](std::string_view word, bool first) { return inner(word, first, take); });
  };
}

PreTokenizer byte_level_splitter(const Json& description) {
  const PreTokenizer spell = [](std::string_view word, bool is_first, const TakeWord& take) {
    const auto& characters = byte_characters();
    std::string spelled;
    for (const uint8_t byte : word) spelled += characters[byte];
    return take(spelled, is_first);
  };
  // GPT-2's words: an English ending, or letters, digits or other signs with the space before them.
  const Pattern words =
      Pattern::regex(R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)");
  const PreTokenizer rest =
      member_or(description, "use_regex", true) ? chained(splitter(words, Matches::Isolated), spell) : spell;
  return [rest, adds_space = member_or(description, "add_prefix_space", true)](
             std::string_view text, bool is_first, const TakeWord& take) {
    return rest(adds_space && !text.starts_with(' ') ? std::string(1, ' ').append(text) : text, is_first,
                take);
  };
}

PreTokenizer metaspace_splitter(const Json& description) {
  const std::string mark = description.at("replacement");
  const PreTokenizer rest = member_or(description, "split", true)
                                ? splitter(Pattern::literal(mark), Matches::MergedWithNext)
                                : whole_text;
  return [=, scheme = prepend_scheme_of(description)](std::string_view text, bool is_first,
                                                      const TakeWord& take) {
    std::string marked = replaced(text, " ", mark);
    if ((scheme == "always" || (scheme == "first" && is_first)) && !marked.starts_with(mark))
      marked.insert(0, mark);
    return marked.empty() || rest(marked, is_first, take);
  };
}

}  // namespace

PreTokenizer make_pre_tokenizer(const Json& description) {
  const std::string type = type_of(description);
  if (type.empty()) return whole_text;
  if (type == "ByteLevel") return byte_level_splitter(description);
  if (type == "Metaspace") return metaspace_splitter(description);
  if (type == "Split")
    return splitter(pattern_of(description), behavior_of(description),
                    member_or(description, "invert", false));
  if (type == "WhitespaceSplit") return splitter(Pattern::regex(R"(\s+)"), Matches::Removed);
  if (type == "Whitespace")
    return splitter(Pattern::regex(R"([\w\x{200C}\x{200D}]+|[^\w\x{200C}\x{200D}\s]+)"), Matches::Removed,
                    /*invert=*/true);
  if (type == "Punctuation") return splitter(Pattern::regex(R"([\p{P}$+<=>^`|~])"), behavior_of(description));
  if (type == "Digits") {
    return splitter(Pattern::regex(R"(\p{N})"), member_or(description, "individual_digits", false)
                                                    ? Matches::Isolated
                                                    : Matches::Contiguous);
  }
  if (type != "Sequence") refuse_stage("pre-tokenizer", description);
  PreTokenizer all;
  for (const PreTokenizer& stage : stages_of(description, "pretokenizers", make_pre_tokenizer))
    all = all ? chained(all, stage) : stage;
  return all ? all : whole_text;
}

}  // namespace lockstep::detail
