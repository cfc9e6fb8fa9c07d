#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace lockstep::hub {

/// The documents of a UTF-8 file of up to 2 GiB. One named *.jsonl, *.ndjson or *.json has a JSON object on
/// each line, with its text under `key`. Any other file is one document, without its byte-order mark, and
/// with "\n" for each line ending. A damaged file is an error that gives the line and the cause.
std::vector<std::string> read_texts(const std::filesystem::path& path, const std::string& key = "text");

}  // namespace lockstep::hub
