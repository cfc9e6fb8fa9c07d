// A safetensors file is the header's size as 8 little-endian bytes, a JSON header, and the tensors' bytes.

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <string_view>

#include <lockstep/core/creation.h>
#include <lockstep/core/io/atomic_file.h>
#include <lockstep/core/io/json_screen.h>
#include <lockstep/core/io/safetensors.h>
#include <lockstep/core/safetensors.h>
#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little, "bytes go to and from the file as they are");

constexpr uint64_t kMaxHeaderSize = 100'000'000;  // the format's own limit
constexpr const char* kMetadataKey = "__metadata__";
constexpr std::pair<DType, std::string_view> kDTypes[] = {
    {DType::Bool, "BOOL"}, {DType::U8, "U8"},     {DType::I32, "I32"}, {DType::I64, "I64"},
    {DType::F16, "F16"},   {DType::BF16, "BF16"}, {DType::F32, "F32"}, {DType::F64, "F64"}};

}  // namespace

class detail::SafetensorsFile::Reader {
 public:
  explicit Reader(const std::filesystem::path& path) : path_(path) {
    std::error_code error;
    const std::filesystem::file_status kind = status(path, error);
    if (error) refuse(error.message());
    if (is_directory(kind)) refuse("it is a directory; name the .safetensors file in it");
    if (!is_regular_file(kind)) refuse("it is not a regular file");
    file_.open(path, std::ios::binary | std::ios::ate);
    if (!file_) refuse(std::strerror(errno));
    size_ = static_cast<uint64_t>(file_.tellg());
    file_.seekg(0);
    const std::string header = read_header();
    data_start_ = sizeof(uint64_t) + header.size();
    entries = parse_header(header);
    std::ranges::sort(entries, {}, [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
    check_coverage(size_ - data_start_);
  }

  Tensor read_tensor(const Entry& entry, const Shape& shape, int64_t first) {
    Tensor tensor = empty(shape, {.dtype = entry.dtype});
    const uint64_t size = detail::byte_size(tensor);
    if (size == 0) return tensor;
    auto* bytes = static_cast<uint8_t*>(detail::data(tensor));
    file_.seekg(static_cast<std::streamoff>(data_start_ + entry.begin + first * element_size(entry.dtype)));
    read(bytes, size);
    if (entry.dtype == DType::Bool && *std::max_element(bytes, bytes + size) > 1) {
      refuse("the bool tensor '", entry.name, "' has a byte other than 0 and 1");
    }
    return tensor;
  }

  std::vector<Entry> entries;

 private:
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    detail::fail("load_safetensors: cannot read '", path_.string(), "': ", parts...);
  }

  void read(void* destination, uint64_t size) {
    if (file_.read(static_cast<char*>(destination), static_cast<std::streamsize>(size))) return;
    refuse(file_.eof() ? "it became shorter while being read" : std::strerror(errno));
  }

  /// Says what a file is whose first bytes are no header size.
  void recognise_other_format(std::string_view start) const {
    if (start.starts_with("version ")) refuse("it is a Git LFS pointer; fetch the file with `git lfs pull`");
    const bool pickle = start[0] == '\x80' && start[1] >= 2 && start[1] <= 5;
    if (pickle || start.starts_with("PK\x03\x04")) {
      refuse("it looks like a pickle or zip checkpoint; convert it with safetensors.torch.save_file");
    }
  }

  std::string read_header() {
    char start[sizeof(uint64_t)];
    if (size_ < sizeof start) refuse("it is truncated, with only ", size_, " bytes");
    read(start, sizeof start);
    const auto header_size = std::bit_cast<uint64_t>(start);
    if (header_size > kMaxHeaderSize) {
      recognise_other_format({start, sizeof start});
      refuse("it is not a safetensors file: its header would have ", header_size, " bytes, and the limit is ",
             kMaxHeaderSize);
    }
    if (header_size > size_ - sizeof start) {
      refuse("it is truncated: its header needs ", header_size, " bytes, but ", size_ - sizeof start,
             " follow");
    }
    std::string header(header_size, '\0');
    read(header.data(), header_size);
    return header;
  }

  std::vector<Entry> parse_header(const std::string& text) const {
    detail::JsonScreen screen;
    if (!Json::sax_parse(text, &screen)) refuse("its header ", screen.problem());
    const Json header = Json::parse(text);
    if (!header.is_object()) refuse("its header is not a JSON object");
    std::vector<Entry> found;
    for (const auto& item : header.items()) {
      const Json& value = item.value();
      if (item.key() != kMetadataKey) {
        found.push_back(parse_entry(item.key(), value));
      } else if (!value.is_null() && !(value.is_object() && std::all_of(value.begin(), value.end(),
                                                                        std::mem_fn(&Json::is_string)))) {
        refuse("its ", kMetadataKey, " is not a map from strings to strings");
      }
    }
    return found;
  }

  std::vector<uint64_t> parse_sizes(const std::string& name, const Json& entry, const char* key) const {
    const auto list = entry.find(key);
    if (list == entry.end() || !list->is_array() ||
        !std::all_of(list->begin(), list->end(), std::mem_fn(&Json::is_number_unsigned))) {
      refuse("tensor '", name, "' needs a list of non-negative integers as its ", key);
    }
    return list->get<std::vector<uint64_t>>();
  }

  DType parse_dtype(const std::string& name, const Json& entry) const {
    const auto field = entry.find("dtype");
    if (field == entry.end() || !field->is_string()) refuse("tensor '", name, "' has no dtype");
    const auto& text = field->get_ref<const std::string&>();
    for (const auto& [dtype, dtype_name] : kDTypes) {
      if (dtype_name == text) return dtype;
    }
    refuse("tensor '", name, "' has the unsupported dtype ", text,
           "; convert it to BOOL, U8, I32, I64, F16, BF16, F32 or F64");
  }

  Entry parse_entry(const std::string& name, const Json& entry) const {
    const DType dtype = parse_dtype(name, entry);
    const std::vector<uint64_t> sizes = parse_sizes(name, entry, "shape");
    if (sizes.size() > Shape::kMaxRank) {
      refuse("tensor '", name, "' has ", sizes.size(), " dimensions, and the limit is ", Shape::kMaxRank);
    }
    Shape shape;
    // The strides of an empty tensor must fit too, so a size of 0 counts as 1.
    int64_t extent = element_size(dtype);
    for (uint64_t size : sizes) {
      if (__builtin_mul_overflow(extent, std::max<uint64_t>(size, 1), &extent)) {
        refuse("the shape of tensor '", name, "' overflows 64 bits");
      }
      shape.push_back(static_cast<int64_t>(size));
    }
    const std::vector<uint64_t> offsets = parse_sizes(name, entry, "data_offsets");
    if (offsets.size() != 2 || offsets[0] > offsets[1]) {
      refuse("the data_offsets of tensor '", name, "' are not a start and an end");
    }
    const uint64_t needed = shape.numel() == 0 ? 0 : static_cast<uint64_t>(extent);
    if (offsets[1] - offsets[0] != needed) {
      refuse("tensor '", name, "' is ", dtype, ' ', shape, " and needs ", needed, " bytes, but has ",
             offsets[1] - offsets[0]);
    }
    return {.name = name, .dtype = dtype, .shape = shape, .begin = offsets[0], .end = offsets[1]};
  }

  /// Every byte after the header must belong to exactly one of the sorted entries.
  void check_coverage(uint64_t available) const {
    uint64_t covered = 0;
    for (const Entry& entry : entries) {
      if (entry.begin < covered) refuse("tensor '", entry.name, "' overlaps another");
      if (entry.begin > covered) refuse("there is a gap before tensor '", entry.name, "'");
      covered = entry.end;
    }
    if (covered > available) {
      refuse("it is truncated: its tensors need ", covered, " bytes, but it has ", available);
    }
    if (covered < available) refuse("it has ", available - covered, " trailing bytes after the last tensor");
  }

  std::filesystem::path path_;
  std::ifstream file_;
  uint64_t size_ = 0;
  uint64_t data_start_ = 0;
};

detail::SafetensorsFile::SafetensorsFile(const std::filesystem::path& path)
    : reader_(std::make_unique<Reader>(path)) {}
detail::SafetensorsFile::~SafetensorsFile() = default;

const std::vector<detail::SafetensorsFile::Entry>& detail::SafetensorsFile::entries() const {
  return reader_->entries;
}

Tensor detail::SafetensorsFile::read(const Entry& entry, const Shape& shape, int64_t first) {
  return reader_->read_tensor(entry, shape, first);
}

namespace {

using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

template <class... Parts>
[[noreturn]] void refuse_to_save(const char* op, const std::filesystem::path& path, const Parts&... parts) {
  detail::fail(op, ": cannot write '", path.string(), "': ", parts...);
}

/// Padded with spaces to a multiple of 8 bytes.
std::string make_header(const char* op, const NamedTensors& tensors,
                        const std::map<std::string, std::string>& metadata,
                        const std::filesystem::path& path) {
  Json header;
  header[kMetadataKey] = metadata;
  // Hugging Face's loaders refuse a file that does not say whose layouts it has.
  header[kMetadataKey].emplace("format", "pt");
  uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const uint64_t end = offset + detail::byte_size(tensor);
    Json& entry = header[name];
    entry["dtype"] =
        std::ranges::find(kDTypes, tensor.dtype(), &std::pair<DType, std::string_view>::first)->second;
    entry["shape"] = std::vector<int64_t>(tensor.shape().begin(), tensor.shape().end());
    entry["data_offsets"] = {offset, end};
    offset = end;
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const Json::type_error&) {
    refuse_to_save(op, path, "a name or the metadata is not valid UTF-8");
  }
  text.resize((text.size() + 7) / 8 * 8, ' ');
  if (text.size() > kMaxHeaderSize) {
    refuse_to_save(op, path, "its header would have ", text.size(), " bytes, and the limit is ",
                   kMaxHeaderSize);
  }
  return text;
}

}  // namespace

void detail::write_safetensors(const char* op, const StateDict& tensors, const std::filesystem::path& path,
                               const std::map<std::string, std::string>& metadata,
                               const ByteObserver& observe, const Placeholders& placeholders) {
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.defined()) refuse_to_save(op, path, "tensor '", name, "' is undefined");
    if (name == kMetadataKey) refuse_to_save(op, path, "the name ", kMetadataKey, " is reserved");
  }
  // With the widest elements first, every tensor is aligned for readers that map the file.
  NamedTensors ordered(tensors.begin(), tensors.end());
  std::ranges::stable_sort(ordered, {}, [](const auto& item) { return -element_size(item.second.dtype()); });
  const std::string header = make_header(op, ordered, metadata, path);
  const uint64_t header_size = header.size();

  AtomicFile file(op, path);
  const auto write = [&](const void* bytes, size_t size) {
    file.write(bytes, size);
    if (observe) observe(bytes, size);
  };
  write(&header_size, sizeof header_size);
  write(header.data(), header.size());
  for (const auto& [name, tensor] : ordered) {
    if (tensor.numel() == 0) continue;
    const Tensor host = placeholders.read(tensor, 0, tensor.numel()).to(Device::cpu());
    write(data(host), byte_size(host));
  }
  file.commit();
}

void save_safetensors(const StateDict& tensors, const std::filesystem::path& path,
                      const std::map<std::string, std::string>& metadata) {
  detail::write_safetensors("save_safetensors", tensors, path, metadata, {});
}

StateDict load_safetensors(const std::filesystem::path& path, Device device) {
  return detail::naming_out_of_memory(detail::concat("load_safetensors of ", path), [&] {
    detail::SafetensorsFile file(path);
    StateDict tensors;
    for (const auto& entry : file.entries())
      tensors.emplace(entry.name, file.read(entry, entry.shape).to(device));
    return tensors;
  });
}

}  // namespace lockstep
