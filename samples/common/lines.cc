#include "common/lines.h"

#include <algorithm>
#include <array>
#include <istream>
#include <ostream>

#include "common/fail.h"

namespace samples {

using namespace lockstep;

namespace {

constexpr size_t kLongestLine = size_t{16} << 20;
constexpr std::string_view kByteOrderMark = "\ufeff";

/// Without the white space, as Python knows it, at its ends.
std::string trimmed(std::string_view text) {
  static const std::vector<std::string_view> spaces = {
      " ",      "\t",     "\n",     "\v",     "\f",     "\r",     "\x1c",   "\x1d",   "\x1e",   "\x1f",
      "\u0085", "\u00a0", "\u1680", "\u2000", "\u2001", "\u2002", "\u2003", "\u2004", "\u2005", "\u2006",
      "\u2007", "\u2008", "\u2009", "\u200a", "\u2028", "\u2029", "\u202f", "\u205f", "\u3000"};
  for (size_t before = 0; std::exchange(before, text.size()) != text.size();) {
    for (const std::string_view space : spaces) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return std::string(text);
}

Ids encode_line(const LineReader& lines, const std::string& line, const Encode& encode) {
  try {
    return encode(line);
  } catch (const Error& error) {
    fail("line ", lines.count(), " of the input: ", error.what());
  }
}

}  // namespace

std::string on_one_line(std::string text) {
  std::ranges::replace_if(
      text, [](char byte) { return static_cast<uint8_t>(byte) < ' ' && byte != '\t'; }, ' ');
  for (const std::string_view separator : {"\u0085", "\u2028", "\u2029"}) {
    for (size_t at = 0; (at = text.find(separator, at)) != text.npos;)
      text.replace(at, separator.size(), 1, ' ');
  }
  return text;
}

std::optional<std::string> LineReader::next() {
  if (in_.peek() == EOF) return {};
  ++count_;
  std::string line;
  for (char byte = 0; in_.get(byte) && byte != '\n';) {
    if (line.size() == kLongestLine) fail("line ", count_, " of the input is longer than 16 MiB");
    line += byte;
  }
  if (line.find('\0') != line.npos)
    fail("line ", count_,
         " of the input is not UTF-8; convert the input, as with 'iconv -f UTF-16 -t UTF-8'");
  // Files that were joined have a mark each, so trimming takes it from any line.
  if (line.starts_with(kByteOrderMark) && (count_ == 1 || trims_)) line.erase(0, kByteOrderMark.size());
  if (line.ends_with('\r')) line.pop_back();
  if (!trims_) return line;
  line = trimmed(line);
  if (line.find('\r') != line.npos)
    fail("line ", count_,
         " of the input has a carriage return inside it; if those end its lines, use tr '\\r' '\\n'");
  return line;
}

void tokenize_lines(LineReader lines, std::ostream& out, const hub::Tokenizer& tokenizer) {
  while (const std::optional<std::string> line = lines.next()) {
    const Ids ids =
        encode_line(lines, *line, [&](const std::string& text) { return tokenizer.encode(text); });
    for (size_t i = 0; i < ids.size(); ++i) out << (i == 0 ? "" : " ") << ids[i];
    if (!(out << std::endl)) fail("cannot write the output");
  }
}

void answer_lines(LineReader& lines, std::ostream& out, int64_t batch_size, const Encode& encode,
                  const std::function<std::vector<std::string>(const std::vector<Ids>&)>& answer) {
  for (bool more = true; more;) {
    std::vector<bool> is_blank;
    std::vector<Ids> batch;
    while (std::ssize(is_blank) < batch_size) {
      const std::optional<std::string> line = lines.next();
      more = line.has_value();
      if (!more) break;
      is_blank.push_back(line->empty());
      if (!line->empty()) batch.push_back(encode_line(lines, *line, encode));
    }
    const std::vector<std::string> answers = batch.empty() ? std::vector<std::string>() : answer(batch);
    auto next = answers.begin();
    for (const bool blank : is_blank) out << (blank ? "" : on_one_line(*next++)) << '\n';
    if (!out.flush()) fail("cannot write the output");
  }
}

Tensor padded(const std::vector<data::Sample>& samples, size_t column, int64_t filler) {
  int64_t width = 0;
  for (const data::Sample& sample : samples) width = std::max(width, sample[column].numel());
  Tensor rows = full({std::ssize(samples), width}, filler);
  for (int64_t i = 0; i < std::ssize(samples); ++i)
    rows[i].slice(0, 0, samples[i][column].numel()).copy_(samples[i][column]);
  return rows;
}

}  // namespace samples
