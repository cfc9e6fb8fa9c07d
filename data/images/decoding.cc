// JPEG through libjpeg, and PNG through libpng. Both report an error by a longjmp, so a function that calls
// setjmp has no object with a destructor: what it fills belongs to its caller.

#include <lockstep/core/creation.h>
#include <lockstep/data/image_folder.h>
#include <lockstep/kernels/runtime/fail.h>

#if LOCKSTEP_WITH_IMAGE_DECODERS
#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdio>
#include <cstring>

#include <jpeglib.h>
// It needs jpeglib.h before it.
#include <jerror.h>
#include <png.h>

#include <lockstep/core/io/files.h>

namespace lockstep::data {
namespace {

constexpr uintmax_t kLargestImageFile = 256 << 20;
constexpr int64_t kMostPixels = 100'000'000;
// Each scan of a progressive JPEG is a pass over all pixels, and real files have about ten.
constexpr int kMostScans = 200;

/// A file on its way to pixels of [height, width, channels].
struct Decoding {
  std::string name;
  std::string bytes = {};
  Tensor pixels = {};
  std::array<char, JMSG_LENGTH_MAX> problem = {};
  std::jmp_buf escape = {};

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    detail::fail("read_image: cannot read '", name, "': ", parts...);
  }

  void check_size(int64_t height, int64_t width) const {
    if (height * width > kMostPixels)
      refuse("it has ", width, " x ", height, " pixels, and the limit is ", kMostPixels);
  }

  uint8_t* allocate(int64_t height, int64_t width, int64_t channels) {
    pixels = empty({height, width, channels}, {.dtype = DType::U8});
    return pixels.data_ptr<uint8_t>();
  }

  [[noreturn]] void give_up(const char* cause) {
    std::snprintf(problem.data(), problem.size(), "%s", cause);
    std::longjmp(escape, 1);
  }
};

struct JpegReader {
  JpegReader() = default;
  JpegReader(const JpegReader&) = delete;
  ~JpegReader() { jpeg_destroy_decompress(&info); }

  jpeg_decompress_struct info = {};
  jpeg_error_mgr errors = {};
  jpeg_progress_mgr progress = {};
};

void on_jpeg_error(j_common_ptr info) {
  std::array<char, JMSG_LENGTH_MAX> cause{};
  info->err->format_message(info, cause.data());
  static_cast<Decoding*>(info->client_data)->give_up(cause.data());
}

/// libjpeg only warns of missing or corrupt pixels, and fills in grey. Its other warnings are about metadata
/// and padding, which cameras often get wrong.
void on_jpeg_message(j_common_ptr info, int level) {
  const int code = info->err->msg_code;
  if (level < 0 && code != JWRN_EXTRANEOUS_DATA && code != JWRN_JFIF_MAJOR && code != JWRN_ADOBE_XFORM &&
      code != JWRN_NOT_SEQUENTIAL)
    on_jpeg_error(info);
}

void on_jpeg_progress(j_common_ptr info) {
  if (reinterpret_cast<j_decompress_ptr>(info)->input_scan_number > kMostScans)
    static_cast<Decoding*>(info->client_data)->give_up("too many scans");
}

bool decode_jpeg(Decoding& file, JpegReader& reader) {
  jpeg_decompress_struct& info = reader.info;
  info.err = jpeg_std_error(&reader.errors);
  info.client_data = &file;
  reader.errors.error_exit = on_jpeg_error;
  reader.errors.emit_message = on_jpeg_message;
  reader.progress.progress_monitor = on_jpeg_progress;
  if (setjmp(file.escape) != 0) return false;
  jpeg_create_decompress(&info);
  info.progress = &reader.progress;
  jpeg_mem_src(&info, reinterpret_cast<const uint8_t*>(file.bytes.data()), file.bytes.size());
  jpeg_read_header(&info, TRUE);
  file.check_size(info.image_height, info.image_width);
  info.out_color_space = info.num_components == 4 ? JCS_CMYK : JCS_RGB;
  jpeg_start_decompress(&info);
  uint8_t* row = file.allocate(info.output_height, info.output_width, info.output_components);
  for (; info.output_scanline < info.output_height; row += size_t{info.output_width} * info.output_components)
    jpeg_read_scanlines(&info, &row, 1);
  return true;
}

/// A JPEG's inks are stored inverted, so each colour is its own channel times that of black.
void mix_in_black(const Tensor& cmyk) {
  auto* pixel = cmyk.data_ptr<uint8_t>();
  for (const uint8_t* end = pixel + cmyk.numel(); pixel < end; pixel += 4) {
    for (int c = 0; c < 3; ++c) pixel[c] = static_cast<uint8_t>((pixel[c] * pixel[3] + 127) / 255);
  }
}

struct PngReader {
  PngReader() = default;
  PngReader(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png, &info, nullptr); }

  png_structp png = nullptr;
  png_infop info = nullptr;
  std::string_view unread;
};

void on_png_error(png_structp png, const char* cause) {
  static_cast<Decoding*>(png_get_error_ptr(png))->give_up(cause);
}

void read_png_bytes(png_structp png, png_bytep out, size_t size) {
  std::string_view& unread = static_cast<PngReader*>(png_get_io_ptr(png))->unread;
  if (size > unread.size()) png_error(png, "the file ends too early");
  std::memcpy(out, unread.data(), size);
  unread.remove_prefix(size);
}

bool decode_png(Decoding& file, PngReader& reader) {
  if (setjmp(file.escape) != 0) return false;
  reader.png =
      png_create_read_struct(PNG_LIBPNG_VER_STRING, &file, on_png_error, [](png_structp, const char*) {});
  reader.info = png_create_info_struct(reader.png);
  if (reader.info == nullptr) throw std::bad_alloc();
  png_structp png = reader.png;
  reader.unread = file.bytes;
  png_set_read_fn(png, &reader, read_png_bytes);
  png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);  // skips all metadata
  png_read_info(png, reader.info);
  const int64_t height = png_get_image_height(png, reader.info);
  const int64_t width = png_get_image_width(png, reader.info);
  file.check_size(height, width);
  png_set_expand(png);
  png_set_strip_16(png);
  png_set_strip_alpha(png);
  png_set_gray_to_rgb(png);
  const int passes = png_set_interlace_handling(png);
  png_read_update_info(png, reader.info);
  uint8_t* pixels = file.allocate(height, width, 3);
  for (int64_t row = 0; row < passes * height; ++row)
    png_read_row(png, pixels + row % height * width * 3, nullptr);
  return true;
}

}  // namespace

Tensor read_image(const std::filesystem::path& path) {
  return detail::naming_out_of_memory(detail::concat("read_image of ", path), [&] {
    Decoding file{path.string()};
    std::error_code error;
    const uintmax_t size = file_size(path, error);
    if (error) file.refuse(error.message());
    if (size > kLargestImageFile) file.refuse("it has ", size, " bytes, and the limit is 256 MiB");
    if (const char *cause = detail::read_in_pieces(
            path, size, [&](const char* piece, size_t n) { file.bytes.append(piece, n); }))
      file.refuse(cause);

    JpegReader jpeg;
    PngReader png;
    const bool is_jpeg = file.bytes.starts_with("\xFF\xD8");
    if (!is_jpeg && !file.bytes.starts_with("\x89PNG"))
      file.refuse(size == 0 ? "it is empty" : "it is neither a JPEG nor a PNG");
    if (!(is_jpeg ? decode_jpeg(file, jpeg) : decode_png(file, png)))
      file.refuse("it is damaged or of a rare kind: ", file.problem.data());
    if (file.pixels.size(2) == 4) mix_in_black(file.pixels);
    return file.pixels.slice(2, 0, 3).permute({2, 0, 1}).contiguous();
  });
}

}  // namespace lockstep::data

#else

lockstep::Tensor lockstep::data::read_image(const std::filesystem::path& path) {
  detail::fail("read_image: cannot read '", path.string(),
               "': Lockstep was built without libjpeg and libpng; install ",
               "libjpeg-dev and libpng-dev, and build it again");
}

#endif
