#include <lockstep/data/text/json_pairs.h>
#include <lockstep/data/text/table_pairs.h>
#include <lockstep/data/text_pairs.h>

namespace lockstep::data {

std::vector<TextPair> read_text_pairs(const std::filesystem::path& path, const TextPairOptions& options) {
  if (options.source.empty() != options.target.empty() ||
      (!options.source.empty() && detail::lowercase(options.source) == detail::lowercase(options.target))) {
    detail::fail("read_text_pairs: the source '", options.source, "' and the target '", options.target,
                 "' must be two different names, or both be left out");
  }
  return detail::naming_out_of_memory(detail::concat("read_text_pairs of ", path), [&] {
    const detail::TextFile file("read_text_pairs", path, 2048);
    if (detail::trim(file.text()).empty()) file.refuse("it is empty");
    std::vector<TextPair> pairs = detail::looks_like_json(file.text())
                                      ? detail::read_json_pairs(file, options)
                                      : detail::read_table_pairs(file, options);
    if (pairs.empty()) file.refuse("it has no pairs");
    return pairs;
  });
}

}  // namespace lockstep::data
