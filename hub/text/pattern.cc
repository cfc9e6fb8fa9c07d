#include <algorithm>
#include <array>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <lockstep/hub/folder/json_file.h>
#include <lockstep/hub/text/pattern.h>
#include <lockstep/hub/text/unicode.h>

namespace lockstep::detail {
namespace {

template <class T>
using PcreHandle = std::unique_ptr<T, void (*)(T*)>;

std::string pcre_message(int code) {
  std::array<PCRE2_UCHAR, 200> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

/// The files' expressions are Oniguruma's, whose `\s` leaves out U+180E and whose `\w` has marks.
std::string in_pcre_syntax(const std::string& expression) {
  const std::string word = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
  std::string result;
  bool in_class = false;
  for (size_t i = 0; i < expression.size(); ++i) {
    const std::string item = expression.substr(i, expression[i] == '\\' ? 2 : 1);
    i += item.size() - 1;
    in_class = item == "[" || (in_class && item != "]");
    if (item == R"(\s)" || item == R"(\S)") {
      result += item == R"(\s)" ? R"(\p{White_Space})" : R"(\P{White_Space})";
    } else if (item == R"(\w)") {
      result += in_class ? word : concat('[', word, ']');
    } else {
      result += item;
    }
  }
  // PCRE2 would take an intersection of classes for plain characters.
  if (expression.find("&&") != expression.npos)
    fail("the regular expression ", shown(expression), " has &&, which is not supported");
  return result;
}

}  // namespace

struct Pattern::Compiled {
  PcreHandle<pcre2_code> code;
};

Pattern Pattern::literal(const std::string& text) {
  if (text.empty()) fail("a pattern is empty");
  Pattern pattern;
  pattern.text_ = text;
  return pattern;
}

Pattern Pattern::regex(const std::string& expression) {
  const std::string source = in_pcre_syntax(expression);
  int error = 0;
  PCRE2_SIZE offset = 0;
  PcreHandle<pcre2_code> code(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                                            PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C,
                                            &error, &offset, nullptr),
                              pcre2_code_free);
  if (!code) fail("the regular expression ", shown(expression), " is not supported: ", pcre_message(error));
  pcre2_jit_compile(code.get(), PCRE2_JIT_COMPLETE);  // where that fails, PCRE2 interprets it
  Pattern pattern = literal(expression);
  pattern.compiled_ = std::make_shared<Compiled>(Compiled{std::move(code)});
  return pattern;
}

bool Pattern::for_each_span(std::string_view text, const TakeSpan& take) const {
  thread_local const PcreHandle<pcre2_match_data> match(pcre2_match_data_create(1, nullptr),
                                                        pcre2_match_data_free);
  thread_local const PcreHandle<pcre2_match_context> context(pcre2_match_context_create(nullptr),
                                                             pcre2_match_context_free);
  if (!match || !context) throw std::bad_alloc();

  const auto find = [&](size_t from) -> std::pair<size_t, size_t> {
    if (!compiled_) {
      const size_t at = text.find(text_, from);
      return {at, at + text_.size()};
    }
    // A huge word takes many steps, and an expression that backtracks without end still gets an error.
    pcre2_set_match_limit(context.get(), std::min<size_t>(10'000'000 + 16 * text.size(), UINT32_MAX));
    const int status = pcre2_match(compiled_->code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()),
                                   text.size(), from, PCRE2_NO_UTF_CHECK, match.get(), context.get());
    if (status == PCRE2_ERROR_NOMATCH) return {text.npos, 0};
    if (status < 0)
      fail("the tokenizer's regular expression ", shown(text_), " failed: ", pcre_message(status));
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
    return {bounds[0], bounds[1]};
  };

  size_t done = 0;
  for (size_t from = 0; from < text.size();) {
    const auto [begin, end] = find(from);
    if (begin == text.npos) break;
    if (begin > done && !take(text.substr(done, begin - done), false)) return false;
    if (!take(text.substr(begin, end - begin), true)) return false;
    done = end;
    from = end > begin || end == text.size() ? end : end + first_character(text.substr(end)).size();
  }
  return done == text.size() || take(text.substr(done), false);
}

std::string Pattern::replace(std::string_view text, std::string_view replacement) const {
  std::string result;
  for_each_span(text, [&](std::string_view span, bool is_match) {
    result += is_match ? replacement : span;
    return true;
  });
  return result;
}

}  // namespace lockstep::detail
