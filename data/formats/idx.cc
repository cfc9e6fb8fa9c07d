// An IDX file is two zero bytes, a type code, the number of dimensions, a 32-bit size for each, and the
// elements. All numbers are big-endian.

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <new>

#include <zlib.h>

#include <lockstep/core/creation.h>
#include <lockstep/data/idx.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::data {
namespace {

static_assert(std::endian::native == std::endian::little, "elements are always byte-swapped");

using Bytes = std::vector<uint8_t>;

// The 8 million images of infinite MNIST have 6 GiB, and the MNIST family deflates to a fifth at best.
constexpr uint64_t kMostBytes = uint64_t{16} << 30;
constexpr uint64_t kMostInflation = 100;
constexpr uint64_t kAlwaysInflated = 64 << 20;

/// A file's bytes, inflated if they start like gzip. zlib's own gzread would ignore trailing garbage.
class Source {
 public:
  explicit Source(const std::filesystem::path& path) : path_(path), file_(std::fopen(path.c_str(), "rbe")) {
    if (file_ == nullptr) refuse(std::strerror(errno));
    refill();
    gzipped_ = stream_.avail_in >= 2 && input_[0] == 0x1F && input_[1] == 0x8B;
    if (gzipped_ && inflateInit2(&stream_, MAX_WBITS + 16) != Z_OK) throw std::bad_alloc();
  }
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  ~Source() {
    if (gzipped_) inflateEnd(&stream_);
  }

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    detail::fail("read_idx: cannot read '", path_.string(), "': ", parts...);
  }

  /// Refuses at once what would take far more memory than the file suggests.
  void check_declared_size(uint64_t size) const {
    if (size > kMostBytes) refuse("its data would have ", size, " bytes, and the limit is ", kMostBytes);
    std::error_code unknown;
    const uint64_t stored = file_size(path_, unknown);
    if (!gzipped_ || unknown || size <= kAlwaysInflated || size / kMostInflation <= stored) return;
    refuse("its ", stored, " bytes would inflate to ", size, ", over ", kMostInflation,
           " times as many; it is truncated or damaged, or else gunzip it first");
  }

  /// The next `size` bytes, or all that are left. Memory grows with what is there, not with what is asked.
  Bytes read(size_t size) {
    Bytes bytes;
    while (bytes.size() < size && refill()) {
      const size_t done = bytes.size();
      bytes.resize(done + std::min(size - done, kChunkSize));
      stream_.next_out = bytes.data() + done;
      stream_.avail_out = static_cast<uInt>(bytes.size() - done);
      gzipped_ ? inflate_some() : copy_some();
      bytes.resize(bytes.size() - stream_.avail_out);
    }
    if (bytes.size() < size && gzipped_ && !member_ended_)
      refuse("it is truncated: its gzip data ends early");
    return bytes;
  }

 private:
  static constexpr size_t kChunkSize = 1 << 16;

  struct Closer {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  /// Whether there is input left.
  bool refill() {
    if (stream_.avail_in > 0) return true;
    if (std::feof(file_.get()) != 0) return false;
    stream_.next_in = input_.data();
    stream_.avail_in = static_cast<uInt>(std::fread(input_.data(), 1, input_.size(), file_.get()));
    if (std::ferror(file_.get()) != 0) refuse(std::strerror(errno));
    return stream_.avail_in > 0;
  }

  void copy_some() {
    const uInt count = std::min(stream_.avail_in, stream_.avail_out);
    std::memcpy(stream_.next_out, stream_.next_in, count);
    stream_.next_in += count;
    stream_.avail_in -= count;
    stream_.avail_out -= count;
  }

  void inflate_some() {
    // A gzip file may be several members, one after another.
    if (member_ended_) {
      if (*stream_.next_in != 0x1F) refuse("it has trailing bytes after its gzip data");
      inflateReset(&stream_);
    }
    const int status = inflate(&stream_, Z_NO_FLUSH);
    member_ended_ = status == Z_STREAM_END;
    if (status != Z_OK && !member_ended_) {
      refuse("its gzip data is corrupt (", stream_.msg != nullptr ? stream_.msg : zError(status), ")");
    }
  }

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, Closer> file_;
  Bytes input_ = Bytes(kChunkSize);
  z_stream stream_ = {};
  bool gzipped_ = false;
  bool member_ended_ = false;
};

/// Reads `count` big-endian elements of `width` bytes, and puts each in the host's order.
Bytes read_elements(Source& source, int64_t count, int width, const char* what) {
  const auto size = static_cast<size_t>(count * width);
  source.check_declared_size(size);
  Bytes bytes = source.read(size);
  if (bytes.size() < size) {
    source.refuse("it is truncated: its ", what, " should have ", size, " bytes, but has ", bytes.size());
  }
  for (size_t i = 0; width > 1 && i < size; i += width) std::reverse(&bytes[i], &bytes[i] + width);
  return bytes;
}

Shape read_shape(Source& source, int rank) {
  if (rank > Shape::kMaxRank)
    source.refuse("it has ", rank, " dimensions, and the limit is ", Shape::kMaxRank);
  const Bytes bytes = read_elements(source, rank, sizeof(uint32_t), "list of sizes");
  Shape shape;
  int64_t extent = sizeof(double);
  for (int i = 0; i < rank; ++i) {
    uint32_t size = 0;
    std::memcpy(&size, &bytes[i * sizeof size], sizeof size);
    if (__builtin_mul_overflow(extent, std::max(size, 1U), &extent))
      source.refuse("its shape overflows 64 bits");
    shape.push_back(size);
  }
  return shape;
}

/// Reads the rest of a file whose elements are `Stored`, into a tensor of `Held`.
template <class Stored, class Held = Stored>
Tensor read_tensor(Source& source, int rank) {
  const Shape shape = read_shape(source, rank);
  const Bytes bytes = read_elements(source, shape.numel(), sizeof(Stored), "data");
  // This read also takes gzip to its checksum.
  if (!source.read(1).empty()) source.refuse("it has trailing bytes after the data of shape ", shape);
  if (bytes.empty()) return empty(shape, {.dtype = detail::kDTypeOf<Held>});
  if constexpr (std::is_same_v<Stored, Held>) {
    return detail::from_host(bytes.data(), detail::kDTypeOf<Held>, shape, {.dtype = detail::kDTypeOf<Held>});
  } else {
    std::vector<Stored> narrow(static_cast<size_t>(shape.numel()));
    std::memcpy(narrow.data(), bytes.data(), bytes.size());
    return tensor(std::vector<Held>(narrow.begin(), narrow.end())).view(shape);
  }
}

Tensor read_any_type(const std::filesystem::path& path) {
  Source source(path);
  const Bytes magic = read_elements(source, 4, 1, "magic number");
  const int rank = magic[3];
  switch (magic[0] == 0 && magic[1] == 0 ? magic[2] : 0) {
    case 0x08:
      return read_tensor<uint8_t>(source, rank);
    case 0x09:
      return read_tensor<int8_t, int32_t>(source, rank);
    case 0x0B:
      return read_tensor<int16_t, int32_t>(source, rank);
    case 0x0C:
      return read_tensor<int32_t>(source, rank);
    case 0x0D:
      return read_tensor<float>(source, rank);
    case 0x0E:
      return read_tensor<double>(source, rank);
    default:
      source.refuse("it is not an IDX file, which starts with two zero bytes and an element type");
  }
}

}  // namespace

Tensor read_idx(const std::filesystem::path& path) {
  return detail::naming_out_of_memory(detail::concat("read_idx of ", path),
                                      [&] { return read_any_type(path); });
}

}  // namespace lockstep::data
