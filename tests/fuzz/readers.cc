// libFuzzer targets for the readers that we wrote; scripts/fuzz runs them. A reader may refuse its input with
// a lockstep::Error. Any other exception, a sanitizer's report, or too much time or memory is a finding.

#include <cstdlib>
#include <fstream>
#include <iostream>

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <lockstep/core/io/json_screen.h>
#include <lockstep/dist/control/link.h>
#include <lockstep/lockstep.h>
#include <lockstep/training/saves/manifest.h>
#include <lockstep/training/sweep/search.h>

#include "encoder_decoder/config.h"

namespace {

using namespace lockstep;
namespace fs = std::filesystem;

void require(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

/// In the current folder, which the script makes for the run.
fs::path as_file(std::string_view bytes, const char* name = "input") {
  std::ofstream(name, std::ios::binary) << bytes;
  return name;
}

void safetensors(std::string_view bytes) {
  for (const auto& [name, tensor] : load_safetensors(as_file(bytes))) tensor.clone();
}

void idx(std::string_view bytes) { data::read_idx(as_file(bytes)).clone(); }

/// The checksum is renewed, or no change would get past it.
void manifest(std::string_view bytes) {
  std::string text(bytes);
  if (detail::JsonScreen screen; nlohmann::json::sax_parse(text, &screen)) {
    if (nlohmann::json content = nlohmann::json::parse(text); content.is_object()) {
      content.erase("crc32");
      text = content.dump();
      content["crc32"] = crc32_z(0, reinterpret_cast<const Bytef*>(text.data()), text.size());
      text = content.dump();
    }
  }
  as_file(text, detail::kManifestName);
  for (const auto& [name, digest] : detail::read_manifest(".").files)
    require(fs::path(name) == fs::path(name).filename() && !name.starts_with('.'), "a name leaves the save");
}

void text_pairs(std::string_view bytes) {
  const data::TextPairOptions named = {.source = "en", .target = "de"};
  for (const auto& [source, target] :
       data::read_text_pairs(as_file(bytes), bytes.size() % 4 == 0 ? named : data::TextPairOptions{})) {
    require(!source.empty() && !target.empty(), "a text is empty");
    nlohmann::json(source + target).dump();  // throws unless it is UTF-8
  }
}

void model_config(std::string_view bytes) {
  as_file(bytes, "tokenizer_config.json");
  const fs::path file = as_file(bytes, "config.json");
  bytes.size() % 2 == 0 ? static_cast<void>(t5::to_json(t5::read_config(file)))
                        : static_cast<void>(t5::read_tokenizer_config("."));
}

void sweep(std::string_view bytes) {
  const detail::SweepConfig config = detail::read_sweep_config(as_file(bytes), {.count = 2});
  detail::suggest(config, 0, {});
}

/// What a stranger might send to a listening rank, over a socket pair.
void rendezvous(std::string_view bytes) {
  std::array<int, 2> ends{};
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0, "there is no socket pair");
  detail::Link link{detail::FileDescriptor(ends[0])};
  const detail::FileDescriptor stranger(ends[1]);
  // In pieces, as the network may deliver them.
  for (const size_t piece = 1 + bytes.size() % 13; !bytes.empty() && link.is_open();) {
    const ssize_t sent = send(stranger.get(), bytes.data(), std::min(piece, bytes.size()), MSG_NOSIGNAL);
    require(sent > 0, "the link has stopped reading");
    bytes.remove_prefix(sent);
    while (const std::optional<detail::Message> message = link.receive()) {
      size_t size = 0;
      for (size_t i = 0; i <= message->fields.size(); ++i) {
        message->number(i);
        size += message->text(i).size();
      }
      require(size <= detail::Link::kUntrustedLimit, "a message is over the limit");
    }
  }
}

const std::map<std::string, void (*)(std::string_view)> kReaders = {
    {"safetensors", safetensors},   {"idx", idx},     {"manifest", manifest},    {"text_pairs", text_pairs},
    {"model_config", model_config}, {"sweep", sweep}, {"rendezvous", rendezvous}};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const char* const name = std::getenv("LOCKSTEP_FUZZ");
  static const auto reader = kReaders.at(name != nullptr ? name : "");
  try {
    reader({reinterpret_cast<const char*>(data), size});
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
