#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>

#include <iconv.h>

#include <lockstep/data/text/text_file.h>

namespace lockstep::detail {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

bool is_among(char c, std::string_view set) { return set.find(c) != std::string_view::npos; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

struct Converted {
  /// UTF-8, up to the first fault.
  std::string text;
  bool complete = false;
};

Converted convert(std::string_view bytes, const char* encoding) {
  iconv_t opened = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(opened) == -1) fail("iconv: this system cannot convert from ", encoding);
  const std::unique_ptr<void, int (*)(iconv_t)> converter(opened, iconv_close);
  Converted result;
  result.text.reserve(bytes.size());
  char* in = const_cast<char*>(bytes.data());
  size_t left = bytes.size();
  std::array<char, 1 << 16> chunk;
  for (bool more = true; more && left > 0;) {
    char* out = chunk.data();
    size_t room = chunk.size();
    more = iconv(converter.get(), &in, &left, &out, &room) != static_cast<size_t>(-1) || errno == E2BIG;
    result.text.append(chunk.data(), out);
  }
  result.complete = left == 0;
  return result;
}

/// The encoding, if it has units of several bytes.
const char* wide_encoding(std::string_view bytes) {
  if (bytes.starts_with("\xFF\xFE\0\0"sv)) return "UTF-32LE";
  if (bytes.starts_with("\0\0\xFE\xFF"sv)) return "UTF-32BE";
  if (bytes.starts_with("\xFF\xFE")) return "UTF-16LE";
  if (bytes.starts_with("\xFE\xFF")) return "UTF-16BE";
  // Whatever the script, separators are ASCII, and so show on which side the zero byte is.
  constexpr std::string_view kSeparators = "\t\n\r ,;:\"";
  int64_t little = 0;
  int64_t big = 0;
  for (size_t i = 0; i + 1 < std::min<size_t>(bytes.size(), 1 << 20); i += 2) {
    little += bytes[i + 1] == 0 && is_among(bytes[i], kSeparators) ? 1 : 0;
    big += bytes[i] == 0 && is_among(bytes[i + 1], kSeparators) ? 1 : 0;
  }
  if (std::max(little, big) < 2 + 8 * std::min(little, big)) return nullptr;
  return little > big ? "UTF-16LE" : "UTF-16BE";
}

/// Whether all bytes above ASCII mean the same in Windows' Western, Central European and Turkish code pages,
/// and stand where such characters do. Then it does not matter which of them the file is in.
bool is_common_latin(std::string_view bytes) {
  constexpr std::string_view kLetters =
      "\xC1\xC2\xC4\xC7\xC9\xCB\xCD\xCE\xD3\xD4\xD6\xDA\xDC\xDF\xE1\xE2\xE4\xE7\xE9\xEB\xED\xEE\xF3\xF4\xF6"
      "\xFA\xFC";
  constexpr std::string_view kWithinWords = "\x92\x96\x97\xA0";
  constexpr std::string_view kBetweenWords = "\x80\x82\x84\x85\x91\x93\x94\x99\xA7\xA9\xAB\xAE\xB0\xB5\xBB";
  const auto letter_at = [&](size_t i) { return i < bytes.size() && is_letter(bytes[i]); };
  for (size_t i = 0; i < bytes.size(); ++i) {
    const char c = bytes[i];
    if (static_cast<unsigned char>(c) < 0x80 || is_among(c, kWithinWords)) continue;
    // A Greek or Cyrillic word has no ASCII letter, and DOS and Mac OS have letters where Windows has signs.
    const bool before = letter_at(i - 1);
    const bool after = letter_at(i + 1);
    const bool fits = is_among(c, kLetters) ? before || after || letter_at(i - 2)
                                            : is_among(c, kBetweenWords) && !(before && after);
    if (!fits) return false;
  }
  return true;
}

const char* binary_format(std::string_view bytes) {
  if (bytes.starts_with("PK\x03\x04")) return "a workbook or a ZIP archive";
  if (bytes.starts_with("\xD0\xCF\x11\xE0")) return "an Excel workbook";
  if (bytes.starts_with("\x1F\x8B")) return "gzipped";
  if (bytes.starts_with("PAR1") && bytes.ends_with("PAR1")) return "a Parquet file";
  return nullptr;
}

void unify_line_ends(std::string& text) {
  if (text.find('\r') == std::string::npos) return;
  size_t size = 0;
  char previous = 0;
  for (const char c : text) {
    if (c != '\n' || previous != '\r') text[size++] = c == '\r' ? '\n' : c;
    previous = c;
  }
  text.resize(size);
}

int64_t last_line(std::string text) {
  unify_line_ends(text);
  return 1 + std::ranges::count(text, '\n');
}

void remove_code_fence(std::string& text) {
  const std::string_view body = trim(text);
  const size_t first_end = body.find('\n');
  if (!body.starts_with("```") || !body.ends_with("\n```")) return;
  if (!std::ranges::all_of(body.substr(3, first_end - 3), is_letter)) return;
  const auto start = static_cast<size_t>(body.data() - text.data());
  text.resize(start + body.size() - 3);
  text.erase(start, first_end);
}

}  // namespace

TextFile::TextFile(const char* op, std::filesystem::path path, int64_t max_mebibytes)
    : op_(op), path_(std::move(path)), text_(decode(read(max_mebibytes))) {
  if (text_.starts_with(kByteOrderMark)) text_.erase(0, kByteOrderMark.size());
  // What DOS's `copy` leaves at the end.
  if (text_.ends_with('\x1A')) text_.pop_back();
  if (const size_t at = text_.find('\0'); at != std::string::npos) {
    refuse_line(last_line(text_.substr(0, at)),
                "it has a NUL character; remove it, and save the file as UTF-8");
  }
  unify_line_ends(text_);
  remove_code_fence(text_);
}

std::string TextFile::read(int64_t max_mebibytes) const {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path_.c_str(), "rbe"), std::fclose);
  if (file == nullptr) refuse(std::strerror(errno));
  const auto check_size = [&](uintmax_t size) {
    if (size > static_cast<uintmax_t>(max_mebibytes) << 20)
      refuse("it is larger than the limit of ", max_mebibytes, " MiB");
  };
  std::error_code unknown;
  std::string bytes;
  if (const uintmax_t size = std::filesystem::file_size(path_, unknown); !unknown) {
    check_size(size);
    bytes.reserve(size);
  }
  std::array<char, 1 << 16> chunk;
  while (std::feof(file.get()) == 0) {
    const size_t size = std::fread(chunk.data(), 1, chunk.size(), file.get());
    if (std::ferror(file.get()) != 0) refuse(std::strerror(errno));
    check_size(bytes.size() + size);
    bytes.append(chunk.data(), size);
  }
  return bytes;
}

std::string TextFile::decode(std::string_view bytes) const {
  if (const char* format = binary_format(bytes))
    refuse("it is ", format, ", not text; unpack it, or export it as text in UTF-8");
  const char* wide = wide_encoding(bytes);
  Converted converted = convert(bytes, wide != nullptr ? wide : "UTF-8");
  if (converted.complete) return std::move(converted.text);
  const int64_t line = last_line(converted.text);
  if (wide != nullptr) refuse_line(line, "its ", wide, " is damaged or cut short");
  if (is_common_latin(bytes)) return convert(bytes, "WINDOWS-1252").text;
  refuse_line(
      line, "byte 0x", std::hex, std::uppercase,
      static_cast<int>(static_cast<unsigned char>(bytes[converted.text.size()])),
      " is not UTF-8, and the encoding cannot be told for sure; save the file as UTF-8 ('CSV UTF-8' in "
      "Excel), or convert it, as with `iconv -f WINDOWS-1252 -t UTF-8`");
}

std::string_view trim(std::string_view text) {
  const auto is_space = [](char c) { return c == ' ' || c == '\t' || c == '\n' || c == '\r'; };
  for (size_t size = 0; size != text.size();) {
    text.remove_prefix(std::ranges::find_if_not(text, is_space) - text.begin());
    text.remove_suffix(std::find_if_not(text.rbegin(), text.rend(), is_space) - text.rbegin());
    size = text.size();
    for (const std::string_view blank : {"\xC2\xA0"sv, kByteOrderMark}) {
      if (text.starts_with(blank)) text.remove_prefix(blank.size());
      if (text.ends_with(blank)) text.remove_suffix(blank.size());
    }
  }
  return text;
}

std::string lowercase(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = is_letter(c) ? static_cast<char>(c | 0x20) : c;
  return result;
}

std::string excerpt(std::string_view text) {
  size_t size = std::min<size_t>(text.size(), 60);
  while (size < text.size() && (text[size] & 0xC0) == 0x80) ++size;
  std::string result(text.substr(0, size));
  std::ranges::replace_if(result, [](char c) { return static_cast<unsigned char>(c) < ' '; }, ' ');
  return "'" + result + (size < text.size() ? "...'" : "'");
}

}  // namespace lockstep::detail
