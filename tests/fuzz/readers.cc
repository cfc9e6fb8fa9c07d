// libFuzzer targets for the readers that we wrote; scripts/fuzz runs them. A reader may refuse its input with
// a lockstep::Error. Any other exception, a sanitizer's report, or too much time or memory is a finding.

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iostream>

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <lockstep/core/io/json_screen.h>
#include <lockstep/dist/control/link.h>
#include <lockstep/hub.h>
#include <lockstep/training/saves/manifest.h>
#include <lockstep/training/sweep/search.h>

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

/// The other files of the folder are the same in each run, or absent.
void model_config(std::string_view bytes) {
  hub::Config config(as_file(bytes, "config.json"));
  config.set("rope_scaling/factor", 2.0);
  config.save("saved.json");
  save_safetensors({{"a", ones(2)}}, "a.safetensors");
  as_file(bytes, "model.safetensors.index.json");
  as_file(bytes, "tokenizer_config.json");
  as_file(R"({"model": {"vocab": [["<pad>", 0], ["</s>", 0], ["<unk>", 0]], "unk_id": 2}})",
          "tokenizer.json");
  hub::Tokenizer(".").encode("a</s>");
  hub::read_eos_token_id(".");
  hub::Weights(".").numel();
}

/// `bytes` are the file `name`, and then, after the last '\1', a text.
void use_tokenizer(std::string_view bytes, const char* name) {
  const size_t end = name == std::string_view("spiece.model") ? bytes.npos : bytes.rfind('\1');
  as_file(bytes.substr(0, end), name);
  const hub::Tokenizer tokenizer(".");
  for (const std::string_view text : {std::string_view(" The \ufb01ne  cat's<s> 12 e\u0301日本\r\n"),
                                      end == bytes.npos ? "" : bytes.substr(end)}) {
    std::vector<int64_t> ids = tokenizer.encode(text);
    std::ranges::reverse(ids);
    nlohmann::json(tokenizer.decode(ids)).dump();  // throws unless it is UTF-8
  }
}

void tokenizer(std::string_view bytes) { use_tokenizer(bytes, "tokenizer.json"); }
void spiece(std::string_view bytes) { use_tokenizer(bytes, "spiece.model"); }

void texts(std::string_view bytes) {
  nlohmann::json(hub::read_texts(as_file(bytes, bytes.size() % 4 == 0 ? "input" : "input.jsonl"))).dump();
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

const std::map<std::string, void (*)(std::string_view)> kReaders = {{"safetensors", safetensors},
                                                                    {"idx", idx},
                                                                    {"manifest", manifest},
                                                                    {"text_pairs", text_pairs},
                                                                    {"model_config", model_config},
                                                                    {"sweep", sweep},
                                                                    {"rendezvous", rendezvous},
                                                                    {"tokenizer", tokenizer},
                                                                    {"spiece", spiece},
                                                                    {"texts", texts}};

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
