#include <algorithm>

#include <lockstep/core/creation.h>
#include <lockstep/core/io/files.h>
#include <lockstep/data/image_folder.h>
#include <lockstep/data/text/text_file.h>

namespace lockstep::data {
namespace {

namespace fs = std::filesystem;
using detail::fail;

// Links are followed, and this ends a loop of them.
constexpr int kDeepestFolder = 16;

/// Sorted, without hidden ones, such as the "._cat.jpg" that macOS puts beside "cat.jpg".
std::vector<std::string> visible_names(const fs::path& folder) {
  std::error_code error;
  std::vector<std::string> names = detail::list_folder(folder, error);
  if (error) fail("ImageFolder: cannot list '", folder.string(), "': ", error.message());
  std::erase_if(names, [](const std::string& name) { return name.starts_with('.'); });
  std::ranges::sort(names);
  return names;
}

bool is_folder(const fs::path& path) {
  std::error_code error;
  return is_directory(path, error);
}

void find_images(const fs::path& folder, int depth, std::vector<std::string>& files) {
  if (depth > kDeepestFolder)
    fail("ImageFolder: '", folder.string(), "' is more than ", kDeepestFolder,
         " folders deep; a link may lead in a circle");
  for (const std::string& name : visible_names(folder)) {
    const fs::path path = folder / name;
    const std::string kind = detail::lowercase(path.extension().string());
    if (is_folder(path)) {
      find_images(path, depth + 1, files);
    } else if (kind == ".jpg" || kind == ".jpeg" || kind == ".png") {
      files.push_back(path);
    }
  }
}

}  // namespace

ImageFolder::ImageFolder(const fs::path& root, std::function<Tensor(const Tensor&)> transform)
    : transform_(std::move(transform)) {
  for (const std::string& name : visible_names(root)) {
    std::vector<std::string> files;
    if (is_folder(root / name)) find_images(root / name, 1, files);
    for (std::string& file : files) samples_.emplace_back(std::move(file), classes_.size());
    if (!files.empty()) classes_.push_back(name);
  }
  if (samples_.empty())
    fail("ImageFolder: '", root.string(),
         "' has no subfolder with JPEG or PNG files; it needs one for each class, as in cats/1.jpg");
}

Sample ImageFolder::get(int64_t index) const {
  if (index < 0 || index >= size()) fail("ImageFolder: there is no sample ", index, " among ", size());
  const Tensor image = read_image(samples_[index].first);
  return {transform_ ? transform_(image) : image, tensor(samples_[index].second)};
}

}  // namespace lockstep::data
