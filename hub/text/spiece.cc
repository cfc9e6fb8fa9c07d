// A spiece.model is a protocol buffer, of which five fields matter. Reading them here lets it share the
// stages of tokenizer.json, whose ids differ from the SentencePiece library's for some accents and spaces.

#include <cmath>
#include <cstring>
#include <map>

#include <lockstep/hub/text/spiece.h>
#include <lockstep/hub/text/unicode.h>

namespace lockstep::detail {
namespace {

[[noreturn]] void refuse_spiece() {
  fail("it is not a SentencePiece model, or is damaged; download it again");
}

uint64_t take_varint(std::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(bytes[0]);
    bytes.remove_prefix(1);
    value |= uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) return value;
  }
  refuse_spiece();
}

/// The bytes of a message's fields, by their numbers, and in order within one number.
class ProtoMessage {
 public:
  explicit ProtoMessage(std::string_view bytes) {
    while (!bytes.empty()) {
      const uint64_t tag = take_varint(bytes);
      std::string_view after = bytes;
      uint64_t size = 0;
      switch (tag % 8) {
        case 0:
          take_varint(after);
          size = bytes.size() - after.size();
          break;
        case 1:
          size = 8;
          break;
        case 2:
          size = take_varint(bytes);
          break;
        case 5:
          size = 4;
          break;
        default:
          refuse_spiece();
      }
      if (size > bytes.size()) refuse_spiece();
      fields_[tag / 8].push_back(bytes.substr(0, size));
      bytes.remove_prefix(size);
    }
  }

  const std::vector<std::string_view>& all(uint64_t field) { return fields_[field]; }
  std::string_view bytes(uint64_t field) { return all(field).empty() ? "" : all(field).back(); }
  /// Both enums that we read start at 1, which is their default.
  uint64_t kind(uint64_t field) {
    std::string_view value = bytes(field);
    return value.empty() ? 1 : take_varint(value);
  }

 private:
  std::map<uint64_t, std::vector<std::string_view>> fields_;
};

}  // namespace

Json describe_spiece_model(std::string_view bytes, int64_t extra_ids) {
  enum ModelField { kPieces = 1, kTrainer = 2, kNormalizer = 3 };
  enum PieceField { kText = 1, kScore = 2, kKind = 3 };
  constexpr uint64_t kAlgorithm = 3;  // of the trainer
  constexpr uint64_t kTable = 2;      // of the normalizer
  constexpr uint64_t kControl = 3;    // the kind of piece that is a special token

  ProtoMessage model(bytes);
  if (model.all(kNormalizer).empty()) refuse_spiece();
  if (ProtoMessage(model.bytes(kTrainer)).kind(kAlgorithm) != 1)
    fail("only Unigram models are read from this format");
  Json vocabulary = Json::array();
  Json added = Json::array();
  for (const std::string_view message : model.all(kPieces)) {
    ProtoMessage piece(message);
    float score = 0;
    if (piece.bytes(kScore).size() == sizeof score)
      std::memcpy(&score, piece.bytes(kScore).data(), sizeof score);
    const std::string text(piece.bytes(kText));
    if (find_invalid_utf8(text) != text.npos || !std::isfinite(score)) refuse_spiece();
    if (piece.kind(kKind) == kControl) added.push_back({{"content", text}, {"special", true}});
    vocabulary.push_back({text, score});
  }
  if (vocabulary.size() < 3 || vocabulary[0][0] != "<pad>" || vocabulary[1][0] != "</s>" ||
      vocabulary[2][0] != "<unk>")
    fail("it is not a T5 vocabulary, which starts with <pad>, </s> and <unk>");
  for (int64_t n = extra_ids - 1; n >= 0; --n) vocabulary.push_back({sentinel(n), 0.0});

  const std::string_view table = ProtoMessage(model.bytes(kNormalizer)).bytes(kTable);
  return {{"model", {{"type", "Unigram"}, {"unk_id", 2}, {"vocab", std::move(vocabulary)}}},
          {"added_tokens", added},
          {"normalizer",
           {{"type", "Precompiled"}, {"precompiled_charsmap", Json::binary({table.begin(), table.end()})}}}};
}

}  // namespace lockstep::detail
