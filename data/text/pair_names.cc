#include <algorithm>
#include <array>

#include <lockstep/data/text/pair_names.h>
#include <lockstep/data/text/text_file.h>

namespace lockstep::detail {
namespace {

// Lists of words, with a space on both sides of each.
constexpr std::string_view kSource = " source sources src ";
constexpr std::string_view kTarget = " target targets tgt trg ";
constexpr std::string_view kLikeSource =
    " input inputs prompt question instruction article document dialogue original quelle quelltext "
    "ausgangstext eingabe ";
constexpr std::string_view kLikeTarget =
    " output outputs completion answer response summary highlights translation translated reference label "
    "labels ziel zieltext ausgabe übersetzung Übersetzung ";
constexpr std::string_view kFiller = " text texts sentence sentences phrase word words string column col ";
constexpr std::string_view kAboutLanguage = " lang language ";
constexpr std::string_view kRegions = " us gb at ch br cn tw mx ca latn ";
constexpr std::array<std::string_view, 26> kLanguages = {" en eng english englisch anglais inglés ",
                                                         " de deu ger german deutsch allemand ",
                                                         " fr fra french français französisch ",
                                                         " es spa spanish español spanisch ",
                                                         " it ita italian italiano italienisch ",
                                                         " pt por portuguese português ",
                                                         " nl nld dutch nederlands ",
                                                         " ro ron romanian ",
                                                         " ru rus russian русский Русский ",
                                                         " uk ukr ukrainian ",
                                                         " pl pol polish polski ",
                                                         " cs ces czech ",
                                                         " sv swe swedish svenska ",
                                                         " da danish dansk ",
                                                         " fi finnish suomi ",
                                                         " hu hun hungarian magyar ",
                                                         " el ell greek ",
                                                         " tr tur turkish türkçe ",
                                                         " ar ara arabic ",
                                                         " he heb hebrew ",
                                                         " hi hin hindi ",
                                                         " zh zho chinese 中文 ",
                                                         " ja jpn japanese 日本語 ",
                                                         " ko kor korean 한국어 ",
                                                         " vi vie vietnamese ",
                                                         " th tha thai "};
// Codes that are everyday words too: "it, es" is also English and German.
constexpr std::string_view kAlsoWords = " it es he hi el da ja de ";

bool is_listed(const std::string& word, std::string_view list) {
  return list.find(" " + word + " ") != std::string_view::npos;
}

enum class Role { None, Source, Target };

struct Meaning {
  /// How surely the name is that of a column of text: 0 for not at all, up to `kSure`.
  int rank = 0;
  Role role = Role::None;
  int language = -1;
};

constexpr int kSure = 3;

/// A name means something only if each of its words does, as in "Source text" or "sentence_en".
Meaning meaning_of(const std::string& name) {
  if (name.size() > 40) return {};
  Meaning meaning;
  bool about_language = false;
  const std::string lower = lowercase(name) + " ";
  for (size_t start = 0, end = 0; start < lower.size(); start = end + 1) {
    end = lower.find_first_of(" _-/()[]#:0123456789", start);
    const std::string word = lower.substr(start, end - start);
    if (word.empty()) continue;
    const auto has_word = [&](std::string_view list) { return is_listed(word, list); };
    if (has_word(kSource) || has_word(kTarget)) {
      meaning.rank = kSure;
      meaning.role = has_word(kSource) ? Role::Source : Role::Target;
    } else if (has_word(kLikeSource) || has_word(kLikeTarget)) {
      if (meaning.rank == kSure) continue;
      meaning.rank = 2;
      meaning.role = has_word(kLikeSource) ? Role::Source : Role::Target;
    } else if (const auto* found = std::ranges::find_if(kLanguages, has_word); found != kLanguages.end()) {
      meaning.rank = std::max(meaning.rank, 1);
      if (meaning.language < 0) meaning.language = static_cast<int>(found - kLanguages.begin());
    } else if (has_word(kFiller)) {
      meaning.rank = std::max(meaning.rank, 1);
    } else if (has_word(kAboutLanguage)) {
      about_language = true;
    } else if (meaning.language < 0 || !has_word(kRegions)) {
      return {};
    }
  }
  if (about_language) meaning.rank = std::min(meaning.rank, 1);
  return meaning;
}

std::optional<PairColumns> find_named(const std::vector<std::string>& names,
                                      const data::TextPairOptions& options) {
  std::vector<std::string> lower(names.size());
  std::ranges::transform(names, lower.begin(), lowercase);
  const std::string source = lowercase(options.source);
  const std::string target = lowercase(options.target);
  if (std::ranges::count(lower, source) != 1 || std::ranges::count(lower, target) != 1) return {};
  return PairColumns{.source = static_cast<size_t>(std::ranges::find(lower, source) - lower.begin()),
                     .target = static_cast<size_t>(std::ranges::find(lower, target) - lower.begin()),
                     .certain = true};
}

}  // namespace

std::optional<PairColumns> find_pair_columns(const std::vector<std::string>& names,
                                             const data::TextPairOptions& options) {
  if (!options.source.empty()) return find_named(names, options);
  if (auto exact = find_named(names, {"source", "target"})) return exact;
  std::vector<std::pair<Meaning, size_t>> known;
  for (size_t i = 0; i < names.size(); ++i) {
    if (const Meaning meaning = meaning_of(names[i]); meaning.rank > 0) known.emplace_back(meaning, i);
  }
  if (known.size() < 2) return {};
  std::ranges::stable_sort(known, std::greater(), [](const auto& entry) { return entry.first.rank; });
  const auto [a, i] = known[0];
  const auto [b, j] = known[1];
  if (known.size() > 2 && (a.rank != b.rank || known[2].first.rank == b.rank)) return {};
  if (a.role != b.role) {
    const bool swapped = a.role == Role::Target || b.role == Role::Source;
    return PairColumns{.source = swapped ? j : i, .target = swapped ? i : j, .certain = b.rank == kSure};
  }
  // "English, Englisch" and "text, Text" are a word and its translation.
  const std::string first = lowercase(names[i]);
  const std::string second = lowercase(names[j]);
  if (a.role != Role::None || first == second || (a.language >= 0 && a.language == b.language) ||
      (is_listed(first, kAlsoWords) && is_listed(second, kAlsoWords))) {
    return {};
  }
  return PairColumns{.source = i, .target = j, .by_order = true};
}

bool resembles_header(const std::vector<std::string>& names) {
  // What pandas calls columns without names.
  if (names == std::vector<std::string>{"0", "1"}) return true;
  const auto is_known = [](const std::string& name) { return meaning_of(name).rank > 0; };
  const auto is_telling = [&](const std::string& name) {
    return is_known(name) && !is_listed(lowercase(name), kAlsoWords);
  };
  const auto is_identifier = [](const std::string& name) {
    return name.empty() || (name.find('_') != std::string::npos && name.find(' ') == std::string::npos);
  };
  // A label, such as "question" or "German", may well follow a sentence.
  const auto is_short = [](const std::string& name) { return std::ranges::count(name, ' ') < 2; };
  return (std::ranges::any_of(names, is_telling) && std::ranges::all_of(names, is_short)) ||
         std::ranges::all_of(names, is_identifier) ||
         (std::ranges::all_of(names, is_known) && lowercase(names.front()) != lowercase(names.back()));
}

bool names_english(const std::string& name) { return meaning_of(name).language == 0; }

}  // namespace lockstep::detail
