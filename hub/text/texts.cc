#include <algorithm>

#include <lockstep/data/text/text_file.h>
#include <lockstep/hub/folder/json_file.h>
#include <lockstep/hub/text/unicode.h>
#include <lockstep/hub/texts.h>

namespace lockstep::hub {

using namespace detail;

namespace {

/// In place, since the text may be most of the memory. It takes CRLF and CR, as Python does.
void unify_line_endings(std::string& text) {
  size_t kept = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '\r' || text[i + 1] != '\n') text[kept++] = text[i] == '\r' ? '\n' : text[i];
  }
  text.resize(kept);
}

std::vector<std::string> json_texts(const std::string& name, std::string_view lines, const std::string& key) {
  std::vector<std::string> texts;
  for (int64_t number = 1; !lines.empty(); ++number) {
    const std::string_view line = lines.substr(0, lines.find('\n'));
    lines.remove_prefix(std::min(line.size() + 1, lines.size()));
    if (trim(line).empty()) continue;
    const std::string place = concat(name, " must have a JSON object on each line, but line ", number);
    const Json record = parse_json(place, line);
    if (!record.is_object()) fail(place, " is ", shown(record));
    const Json& text = member(record, key);
    if (!text.is_string())
      fail(name, ", line ", number, ": there is no text under the key ", shown(key), " in ", shown(record));
    texts.push_back(text);
  }
  return texts;
}

}  // namespace

std::vector<std::string> read_texts(const std::filesystem::path& path, const std::string& key) {
  return naming_out_of_memory(concat("read_texts of ", path), [&] {
    std::vector<std::string> whole(1);
    std::string& text = whole[0] = read_whole_file(path, 2048);
    unify_line_endings(text);
    // UTF-16 without its mark would pass for UTF-8, but for its zeros.
    if (const size_t bad = std::min(find_invalid_utf8(text), text.find('\0')); bad != text.npos) {
      fail(path.string(), ", line ", 1 + std::count(text.data(), text.data() + bad, '\n'),
           ": this is not UTF-8 text; unpack the file if it is compressed, or convert it, as with ",
           "'iconv -f UTF-16 -t UTF-8' or 'iconv -f WINDOWS-1252 -t UTF-8'");
    }
    if (text.starts_with("\ufeff")) text.erase(0, 3);
    const std::string kind = lowercase(path.extension().string());
    if (kind == ".jsonl" || kind == ".ndjson" || kind == ".json") return json_texts(path.string(), text, key);
    return whole;
  });
}

}  // namespace lockstep::hub
