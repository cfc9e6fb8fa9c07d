// Commands that give one line of output for each line of input.
#pragma once

#include <iosfwd>

#include <lockstep/hub.h>

namespace samples {

using Ids = std::vector<int64_t>;

/// Lines of UTF-8 of up to 16 MiB, with or without a byte-order mark or CRLF.
class LineReader {
 public:
  /// `trims` drops the white space at a line's ends, as the reader of text pairs does.
  explicit LineReader(std::istream& in, bool trims = false) : in_(in), trims_(trims) {}

  /// Without its ending, or nothing at the end of the input.
  std::optional<std::string> next();
  /// The lines read so far.
  int64_t count() const { return count_; }

 private:
  std::istream& in_;
  bool trims_;
  int64_t count_ = 0;
};

/// With a space for all that any reader takes for the end of a line.
std::string on_one_line(std::string text);

using Encode = std::function<Ids(const std::string& line)>;

/// Writes each line's ids.
void tokenize_lines(LineReader lines, std::ostream& out, const lockstep::hub::Tokenizer& tokenizer);

/// Writes a blank line for a blank one, and else its answer, with spaces for line breaks. `answer` gets the
/// ids of up to `batch_size` lines.
void answer_lines(LineReader& lines, std::ostream& out, int64_t batch_size, const Encode& encode,
                  const std::function<std::vector<std::string>(const std::vector<Ids>&)>& answer);

/// The rows as one matrix, as wide as the longest. `column` picks each sample's row.
lockstep::Tensor padded(const std::vector<lockstep::data::Sample>& samples, size_t column, int64_t filler);

}  // namespace samples
