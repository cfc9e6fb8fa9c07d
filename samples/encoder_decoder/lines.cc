#include "lines.h"

#include <algorithm>
#include <istream>
#include <ostream>

#include "files.h"
#include "inference.h"
#include "text.h"

namespace t5 {

namespace {

constexpr size_t kLongestLine = size_t{16} << 20;
constexpr std::string_view kByteOrderMark = "\ufeff";

/// The next line without its ending, or nothing at the end of the input.
std::optional<std::string> read_line(std::istream& in, int64_t number) {
  if (in.peek() == EOF) return {};
  std::string line;
  for (char byte = 0; in.get(byte) && byte != '\n';) {
    if (line.size() == kLongestLine) fail("line ", number, " of the input is longer than 16 MiB");
    line += byte;
  }
  if (line.find('\0') != line.npos || drop_invalid_utf8(line) != line) {
    fail("line ", number, " of the input is not UTF-8; convert the input, as with ",
         "'iconv -f UTF-16 -t UTF-8' or 'iconv -f WINDOWS-1252 -t UTF-8'");
  }
  // Files that were joined have a mark each, so it is not only on the first line.
  if (line.starts_with(kByteOrderMark)) line.erase(0, kByteOrderMark.size());
  // Training pairs lose the space at their ends too.
  line = std::string(stripped(stripped(line, End::Front), End::Back));
  if (line.find('\r') != line.npos)
    fail("line ", number,
         " of the input has a carriage return inside it; if those end its lines, use tr '\\r' '\\n'");
  return line;
}

/// Readers differ in what they take for the end of a line, so this replaces all that any does.
std::string on_one_line(std::string text) {
  std::ranges::replace_if(
      text, [](char byte) { return static_cast<uint8_t>(byte) < ' ' && byte != '\t'; }, ' ');
  for (const char* separator : {"\u0085", "\u2028", "\u2029"}) text = replaced(text, separator, " ");
  return text;
}

}  // namespace

std::string answer_lines(const TextModel& text_model, std::istream& in, std::ostream& out,
                         const LineSettings& settings) {
  const Tokenizer& tokenizer = text_model.tokenizer;
  int64_t lines = 0;
  int64_t truncated = 0;
  int64_t unfinished = 0;
  for (bool more = true; more;) {
    std::vector<bool> is_blank;
    std::vector<Ids> sources;
    while (std::ssize(is_blank) < settings.batch_size) {
      const std::optional<std::string> line = read_line(in, lines + 1);
      more = line.has_value();
      if (!more) break;
      ++lines;
      is_blank.push_back(line->empty());
      if (!line->empty())
        truncated += truncate(sources.emplace_back(tokenizer.encode(*line, settings.max_source_tokens)),
                              settings.max_source_tokens);
    }

    const std::vector<Ids> outputs = generate(text_model.model, sources, settings.max_new_tokens);
    auto output = outputs.begin();
    for (const bool blank : is_blank) {
      if (!blank) {
        unfinished += output->back() != kEnd;
        out << on_one_line(tokenizer.decode(*output++, settings.keep_special_tokens));
      }
      out << '\n';
    }
    if (!out.flush()) fail("cannot write the output");
  }

  std::ostringstream report;
  if (truncated > 0)
    report << "Truncated " << truncated << " of " << lines << " lines to " << settings.max_source_tokens
           << " tokens.\n";
  if (unfinished > 0) {
    report << "Cut off " << unfinished << " of " << lines << " outputs at " << settings.max_new_tokens
           << " tokens; --max-new-tokens sets that.\n";
  }
  return report.str();
}

void tokenize_lines(const Tokenizer& tokenizer, std::istream& in, std::ostream& out) {
  for (int64_t number = 1; const std::optional<std::string> line = read_line(in, number); ++number) {
    const Ids ids = tokenizer.encode(*line);
    for (size_t i = 0; i < ids.size(); ++i) out << ids[i] << (i + 1 < ids.size() ? ' ' : '\n');
    if (!out.flush()) fail("cannot write the output");
  }
}

}  // namespace t5
