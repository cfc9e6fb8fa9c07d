// Pairs in JSON: records one after another, on a line each or not, or all in one array.

#include <algorithm>
#include <set>

#include <nlohmann/json.hpp>

#include <lockstep/data/text/json_pairs.h>
#include <lockstep/data/text/pair_names.h>

namespace lockstep::detail {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kMaxDepth = 32;
constexpr int kMaxItems = 16384;

/// Whether `text` starts with `first`, and after any white space goes on with one of `then`.
bool opens(std::string_view text, char first, std::string_view then) {
  if (!text.starts_with(first)) return false;
  const size_t next = text.find_first_not_of(" \t\n", 1);
  return next != std::string_view::npos && then.find(text[next]) != std::string_view::npos;
}

/// Cuts the text into records, so that each is parsed alone and a fault has a line.
class Records {
 public:
  explicit Records(const TextFile& file) : file_(file), rest_(file.text()) {
    skip_gap();
    in_array_ = opens(rest_, '[', "{[]");
    if (in_array_) advance(1);
  }

  /// Where the last record starts.
  int64_t line() const { return record_line_; }

  /// Whether an object of the last record has that key twice, of which the parser keeps only the last.
  bool repeats(const std::string& key) const { return repeated_.contains(key); }

  bool next(Json& record) {
    skip_gap();
    if (in_array_ && rest_.starts_with(']')) {
      in_array_ = false;
      advance(1);
      skip_gap();
    }
    if (rest_.empty()) {
      if (in_array_) file_.refuse_line(line_, "the array is not closed; the file may be cut short");
      return false;
    }
    record_line_ = line_;
    if (rest_[0] != '{' && rest_[0] != '[') {
      file_.refuse_line(line_, excerpt(rest_.substr(0, rest_.find('\n'))),
                        R"( is not a JSON record like {"source": "...", "target": "..."})");
    }
    const std::string_view text = rest_.substr(0, record_size());
    try {
      record = Json::parse(text);
    } catch (const Json::exception& error) {
      // The library's own position counts from the record's start.
      const std::string_view what = error.what();
      const size_t cause = what.find(" - ");
      file_.refuse_line(line_, "the record is not valid JSON: ",
                        what.substr(cause == std::string_view::npos ? 0 : cause + 3, 200));
    }
    repeated_.clear();
    if (count_keys(record) != keys_) find_repeated_keys(text);
    advance(text.size());
    return true;
  }

 private:
  void advance(size_t size) {
    line_ += std::ranges::count(rest_.substr(0, size), '\n');
    rest_.remove_prefix(size);
  }

  void skip_gap() {
    for (size_t size = 0; size != rest_.size();) {
      size = rest_.size();
      advance(std::min(rest_.find_first_not_of(" \t\n,"), size));
      if (rest_.starts_with("\xEF\xBB\xBF")) advance(3);
    }
  }

  static int count_keys(const Json& value) {
    int count = value.is_object() ? static_cast<int>(value.size()) : 0;
    if (!value.is_structured()) return count;
    for (const Json& item : value) count += count_keys(item);
    return count;
  }

  void find_repeated_keys(std::string_view text) {
    std::vector<std::set<std::string>> open;
    std::ignore = Json::parse(text, [&](int /*depth*/, Json::parse_event_t event, const Json& parsed) {
      if (event == Json::parse_event_t::object_start) open.emplace_back();
      if (event == Json::parse_event_t::object_end) open.pop_back();
      if (event == Json::parse_event_t::key && !open.back().insert(parsed).second)
        repeated_.emplace(trim(parsed.get_ref<const std::string&>()));
      return true;
    });
  }

  size_t record_size() {
    int depth = 0;
    keys_ = 0;
    bool in_string = false;
    for (size_t i = 0; i < rest_.size(); ++i) {
      const char c = rest_[i];
      if (in_string) {
        if (c == '\n') break;
        in_string = c != '"';
        i += c == '\\' ? 1 : 0;
      } else if (c == '"') {
        in_string = true;
      } else if (c == ':') {
        if (++keys_ > kMaxItems) file_.refuse_line(line_, "the record has more than ", kMaxItems, " keys");
      } else if (c == '{' || c == '[') {
        if (++depth > kMaxDepth)
          file_.refuse_line(line_, "it is nested more than ", kMaxDepth, " levels deep");
      } else if ((c == '}' || c == ']') && --depth == 0) {
        return i + 1;
      }
    }
    file_.refuse_line(line_, "the record lacks a closing ", in_string ? "quote" : "bracket");
  }

  const TextFile& file_;
  std::string_view rest_;
  int64_t line_ = 1;
  int64_t record_line_ = 1;
  bool in_array_ = false;
  int keys_ = 0;  ///< in the text of the last record
  std::set<std::string> repeated_;
};

class PairReader {
 public:
  PairReader(const TextFile& file, data::TextPairOptions keys)
      : file_(file), records_(file), keys_(std::move(keys)) {}

  std::vector<data::TextPair> read() {
    std::vector<data::TextPair> pairs;
    for (Json record; records_.next(record);) {
      if (record.is_object()) {
        const auto nested = record.find("translation");
        pairs.push_back(from_object(nested != record.end() && nested->is_object() ? *nested : record));
      } else if (record.size() == 2 && keys_.source.empty()) {
        pairs.push_back({text(record[0], "the source"), text(record[1], "the target")});
      } else {
        refuse("expected a pair, but found an array of ", record.size());
      }
    }
    return pairs;
  }

 private:
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    file_.refuse_line(records_.line(), parts...);
  }

  /// The first record settles the keys, so that the direction cannot change on the way.
  data::TextPair from_object(const Json& object) {
    std::vector<std::string> names;
    std::vector<const Json*> values;
    for (auto item = object.begin(); item != object.end(); ++item) {
      names.emplace_back(trim(item.key()));
      values.push_back(&item.value());
    }
    const std::optional<PairColumns> columns = find_pair_columns(names, keys_);
    if (!columns) {
      std::string found;
      for (size_t i = 0; i < std::min<size_t>(names.size(), 8); ++i)
        found += (i > 0 ? ", " : "") + excerpt(names[i]);
      const data::TextPairOptions wanted =
          keys_.source.empty() ? data::TextPairOptions{"source", "target"} : keys_;
      refuse("expected the keys '", wanted.source, "' and '", wanted.target, "', but found ",
             names.empty() ? "none" : found);
    }
    const std::string& source = names[columns->source];
    const std::string& target = names[columns->target];
    // Many programs sort keys, so alphabetical order says nothing about the direction.
    if (columns->by_order && source < target && !names_english(source)) {
      refuse("the keys ", excerpt(source), " and ", excerpt(target),
             " do not say which is the source; "
             "rename them to 'source' and 'target', or name them in the options `source` and `target`");
    }
    for (const std::string& key : {source, target, std::string("translation")}) {
      if (records_.repeats(key)) refuse("the record has the key ", excerpt(key), " twice; remove one");
    }
    if (keys_.source.empty()) keys_ = {source, target};
    return {text(*values[columns->source], "'" + source + "'"),
            text(*values[columns->target], "'" + target + "'")};
  }

  std::string text(const Json& value, const std::string& what) const {
    if (value.is_number_integer()) return value.dump();
    if (!value.is_string()) refuse(what, " must be a string, but is of type ", value.type_name());
    const std::string_view trimmed = trim(value.get_ref<const std::string&>());
    if (trimmed.empty()) refuse(what, " is empty; fill it in, or remove the record");
    if (trimmed.find('\0') != std::string_view::npos) refuse(what, " has a NUL character; remove it");
    return std::string(trimmed);
  }

  const TextFile& file_;
  Records records_;
  data::TextPairOptions keys_;
};

}  // namespace

bool looks_like_json(std::string_view text) {
  text = trim(text);
  const std::string_view first = trim(text.substr(0, text.find('\n')));
  // JSON may also be the source in a table.
  if (first.find("}\t") != std::string_view::npos || first.find("]\t") != std::string_view::npos)
    return false;
  if (opens(text, '{', "\"'") || opens(text, '[', "{\"") || first == "[" || first.starts_with("[[\"") ||
      text == "[]")
    return true;
  // Records under a title or a comment, which a table would split at their commas.
  const size_t last_start = text.rfind('\n');
  if (last_start == std::string_view::npos) return false;
  const std::string_view last = trim(text.substr(last_start));
  return opens(last, '{', "\"") && last.ends_with('}') && last.find('\t') == std::string_view::npos;
}

std::vector<data::TextPair> read_json_pairs(const TextFile& file, const data::TextPairOptions& options) {
  return PairReader(file, options).read();
}

}  // namespace lockstep::detail
