#include <algorithm>
#include <charconv>
#include <limits>
#include <set>

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <lockstep/training/sweep/yaml.h>

namespace lockstep::detail {
namespace {

using NodeKind = YamlNode::Kind;

constexpr size_t kMaxDepth = 32;
constexpr int64_t kMaxExpandedBytes = 32 << 20;

/// Builds the tree from the parser's events, so that the limits hold while it grows.
class Builder final : public YAML::EventHandler {
 public:
  explicit Builder(const TextFile& file) : file_(file) {}

  YamlNode take() { return std::move(root_); }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    add({.line = mark.line + 1}, anchor);
  }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    const bool quoted = tag == "!" || tag == "tag:yaml.org,2002:str";
    if (!quoted && tag != "?" && tag != "tag:yaml.org,2002:float" && tag != "tag:yaml.org,2002:int")
      file_.refuse_line(mark.line + 1, "the tag ", excerpt(tag), " is not supported");
    add({.kind = NodeKind::Scalar, .line = mark.line + 1, .text = text, .quoted = quoted}, anchor);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end())
      file_.refuse_line(mark.line + 1, "an alias refers to a value that contains it");
    charge(found->second, mark.line + 1, open_.size());
    add(found->second, YAML::NullAnchor);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(NodeKind::List, mark, anchor);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(NodeKind::Map, mark, anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  /// Accounts for a copy of `node` at `depth`.
  void charge(const YamlNode& node, int64_t line, size_t depth) {
    if (depth > kMaxDepth) file_.refuse_line(line, "it is nested more than ", kMaxDepth, " levels deep");
    bytes_ += static_cast<int64_t>(sizeof node + node.key.size() + node.text.size());
    if (bytes_ > kMaxExpandedBytes)
      file_.refuse_line(line, "with its aliases expanded it takes more than ", kMaxExpandedBytes >> 20,
                        " MiB");
    for (const YamlNode& item : node.items) charge(item, line, depth + 1);
  }

  void open(NodeKind kind, const YAML::Mark& mark, YAML::anchor_t anchor) {
    open_.emplace_back(YamlNode{.kind = kind, .line = mark.line + 1}, anchor);
    charge(open_.back().first, mark.line + 1, open_.size());
  }

  void close() {
    auto [node, anchor] = std::move(open_.back());
    open_.pop_back();
    if (node.kind == NodeKind::Map) node.items = pair_up(std::move(node.items));
    add(std::move(node), anchor);
  }

  void add(YamlNode node, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) {
      charge(node, node.line, open_.size());
      anchors_[anchor] = node;
    }
    if (!open_.empty()) {
      open_.back().first.items.push_back(std::move(node));
    } else if (node.kind != NodeKind::Null) {
      if (root_.kind != NodeKind::Null)
        file_.refuse_line(node.line, "a second document starts here; keep one");
      root_ = std::move(node);
    }
  }

  /// Keys and values arrive in turn.
  std::vector<YamlNode> pair_up(std::vector<YamlNode> flat) const {
    std::vector<YamlNode> entries;
    std::vector<YamlNode> merged;
    std::set<std::string> seen;
    for (size_t i = 0; i + 1 < flat.size(); i += 2) {
      const YamlNode& key = flat[i];
      YamlNode& value = flat[i + 1];
      if (key.kind != NodeKind::Scalar) file_.refuse_line(key.line, "a key must be a name");
      if (!seen.insert(key.text).second)
        file_.refuse_line(key.line, "the key ", excerpt(key.text), " is given twice");
      value.key = key.text;
      value.line = key.line;
      if (key.text != "<<" || key.quoted) {
        entries.push_back(std::move(value));
      } else if (value.kind == NodeKind::List) {
        merged = std::move(value.items);
      } else {
        merged.push_back(std::move(value));
      }
    }
    for (YamlNode& map : merged) {
      if (map.kind != NodeKind::Map) file_.refuse_line(map.line, "'<<' takes a map or a list of maps");
      for (YamlNode& entry : map.items) {
        if (seen.insert(entry.key).second) entries.push_back(std::move(entry));
      }
    }
    return entries;
  }

  const TextFile& file_;
  YamlNode root_;
  std::vector<std::pair<YamlNode, YAML::anchor_t>> open_;
  std::map<YAML::anchor_t, YamlNode> anchors_;
  int64_t bytes_ = 0;
};

/// The UTF-16 unit of the escape `\uXXXX` at the start of `text`, or 0.
unsigned escaped_unit(std::string_view text) {
  unsigned unit = 0;
  if (text.size() >= 6 && text.starts_with("\\u")) std::from_chars(&text[2], &text[5] + 1, unit, 16);
  return unit;
}

/// Mends what yaml-cpp would misread: no-break spaces that stand for spaces, and JSON's surrogate pairs.
std::string mended_text(const TextFile& file) {
  const bool json = trim(file.text()).starts_with('{');
  std::string text;
  int64_t line = 1;
  for (std::string_view rest = file.text(); !rest.empty();) {
    const char previous = text.empty() ? '\n' : text.back();
    const unsigned high = json && previous != '\\' ? escaped_unit(rest) : 0;
    const unsigned low = high >> 10 == 0x36 ? escaped_unit(rest.substr(6)) : 0;
    if (low >> 10 == 0x37) {
      const unsigned code = 0x10000 + ((high & 0x3FF) << 10) + (low & 0x3FF);
      text += concat("\\U00", code < 0x100000 ? "0" : "", std::hex, code);
      rest.remove_prefix(12);
    } else if (rest.starts_with("\xC2\xA0") &&
               std::string_view("\n :,-").find(previous) != std::string::npos) {
      text += ' ';
      rest.remove_prefix(2);
    } else {
      if (!json && previous == '\n' && rest[0] == '\t' && !trim(rest.substr(0, rest.find('\n'))).empty())
        file.refuse_line(line, "it is indented with a tab; YAML needs spaces");
      line += rest[0] == '\n' ? 1 : 0;
      text += rest[0];
      rest.remove_prefix(1);
    }
  }
  // yaml-cpp overlooks an unclosed quote if the text ends with a line break.
  return text + "\n#";
}

template <class T>
std::optional<T> parse_number(std::string_view text) {
  T number = 0;
  const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (status != std::errc() || end != text.data() + text.size()) return {};
  return number;
}

}  // namespace

const YamlNode* YamlNode::find(std::string_view name) const {
  const auto found = std::ranges::find(items, name, &YamlNode::key);
  return found == items.end() ? nullptr : &*found;
}

Setting YamlNode::value() const {
  if (quoted) return text;
  const std::string lower = lowercase(text);
  if (lower == "true" || lower == "yes" || lower == "on") return true;
  if (lower == "false" || lower == "no" || lower == "off") return false;
  if (lower == ".inf" || lower == "-.inf" || lower == ".nan") return std::numeric_limits<double>::quiet_NaN();
  std::string digits = lower.substr(lower.starts_with('+') ? 1 : 0);
  const size_t first = digits.starts_with('-') ? 1 : 0;
  if (digits.find_first_of(".0123456789") != first) return text;
  std::erase(digits, '_');
  if (const auto integer = parse_number<int64_t>(digits)) return *integer;
  if (const auto real = parse_number<double>(digits)) return *real;
  return text;
}

YamlNode parse_yaml(const TextFile& file) {
  std::istringstream text(mended_text(file));
  Builder builder(file);
  try {
    YAML::Parser parser(text);
    // After a stray comma, yaml-cpp yields empty documents for ever.
    for (int documents = 0; parser.HandleNextDocument(builder); ++documents) {
      if (documents > 8) file.refuse("it is not valid YAML or JSON: a comma stands outside any brackets");
    }
  } catch (const YAML::Exception& error) {
    file.refuse_line(std::min<int64_t>(error.mark.line, std::ranges::count(file.text(), '\n')) + 1,
                     "it is not valid YAML or JSON: ", error.msg);
  }
  return builder.take();
}

}  // namespace lockstep::detail
