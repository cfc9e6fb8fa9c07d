#include <algorithm>
#include <cerrno>
#include <charconv>
#include <fstream>
#include <iostream>

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>
#include <zlib.h>

#include <lockstep/core/creation.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/training/tracking/log_file.h>

namespace lockstep::detail {

namespace fs = std::filesystem;

namespace {

constexpr std::string_view kAside = "previous-";

uint32_t extend_crc(uint32_t crc, std::string_view bytes) {
  return static_cast<uint32_t>(crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

/// The checksum of a file's first `bytes`, if it has that many.
std::optional<uint32_t> crc_of_start(const fs::path& path, int64_t bytes) {
  std::ifstream in(path, std::ios::binary);
  std::string piece;
  uint32_t crc = 0;
  for (; bytes > 0; bytes -= std::ssize(piece)) {
    piece.resize(static_cast<size_t>(std::min<int64_t>(bytes, 1 << 16)));
    if (!in.read(piece.data(), std::ssize(piece))) return {};
    crc = extend_crc(crc, piece);
  }
  return crc;
}

/// Empty if `folder` cannot be read.
std::vector<fs::path> entries(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    paths.push_back(entry->path());
  }
  return paths;
}

fs::path aside(const fs::path& folder, int64_t number) {
  return folder / (std::string(kAside) + std::to_string(number));
}

/// The N of each `previous-N`, largest first.
std::vector<int> aside_numbers(const fs::path& folder) {
  std::vector<int> numbers;
  for (const fs::path& path : entries(folder)) {
    const std::string name = path.filename();
    if (!name.starts_with(kAside)) continue;
    int number = 0;
    std::from_chars(name.data() + kAside.size(), name.data() + name.size(), number);
    if (number > 0 && path == aside(folder, number)) numbers.push_back(number);
  }
  std::ranges::sort(numbers, std::greater());
  return numbers;
}

bool is_there(const fs::path& path) {
  std::error_code error;
  return exists(symlink_status(path, error));
}

}  // namespace

LogFile::Descriptor::~Descriptor() {
  if (is_open()) close(number_);
}

LogFile::LogFile(const LogFormat& format, const fs::path& folder) : format_(format) {
  if (folder.empty()) fail(format_.op, ": the folder's name is empty; use \".\" for the current one");
  std::error_code error;
  folder_ = absolute(folder, error);
  check(error, folder);
}

int64_t LogFile::end() {
  if (!file_.is_open()) begin();
  if (written_.bytes == 0 && format_.header != nullptr) write(format_.header());
  return written_.bytes;
}

void LogFile::append(std::string_view record) {
  end();
  write(record);
}

void LogFile::begin() {
  std::error_code error;
  create_directories(folder_, error);
  check(error, folder_);
  move_aside();
  path_ = folder_ / format_.name("");
  file_ = open_locked(path_, O_CREAT | O_EXCL);
}

void LogFile::write(std::string_view bytes) {
  for (int64_t done = 0; done < std::ssize(bytes);) {
    const ssize_t count = pwrite(file_.number(), bytes.data() + done,
                                 bytes.size() - static_cast<size_t>(done), written_.bytes + done);
    if (count >= 0) {
      done += count;
    } else if (errno != EINTR) {
      const std::error_code error(errno, std::generic_category());
      // If this fails too, the next record overwrites the fragment.
      std::ignore = ftruncate(file_.number(), written_.bytes);
      check(error, path_);
    }
  }
  written_ = {written_.bytes + std::ssize(bytes), extend_crc(written_.crc, bytes)};
}

void LogFile::sync() {
  if (synced_ == written_.bytes) return;
  check(fdatasync(file_.number()) == 0, path_);
  if (synced_ == 0) {
    // The name is on disk only once its folder is. Not every folder can be opened or synced.
    const Descriptor parent(open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (parent.is_open()) check(fsync(parent.number()) == 0 || errno == EINVAL, folder_);
  }
  synced_ = written_.bytes;
}

StateDict LogFile::state_dict() {
  sync();
  return {{"bytes", tensor(written_.bytes)}, {"crc32", tensor(int64_t{written_.crc})}};
}

bool LogFile::load_state_dict(const StateDict& state) {
  const std::string op = concat(format_.op, "::load_state_dict");
  check_names(op.c_str(), state, {{"bytes", {}}, {"crc32", {}}});
  const auto number = [&](const char* key, int64_t most) {
    check_shape(op.c_str(), key, state.at(key), {});
    const auto value = state.at(key).item<int64_t>();
    if (value < 0 || value > most) fail(op, ": ", key, " must be 0 to ", most, ", got ", value);
    return value;
  };
  const Progress progress{number("bytes", INT64_MAX), static_cast<uint32_t>(number("crc32", UINT32_MAX))};

  file_ = Descriptor();
  written_ = {};
  synced_ = 0;
  if (progress.bytes == 0) return false;
  const fs::path log = find(progress);
  if (log.empty()) {
    std::cerr << concat(format_.op, ": the log in '", folder_.string(),
                        "' is missing, shorter than when the state was saved, or another run's; starting a "
                        "new one, and keeping any old one in ",
                        kAside, "N\n");
    return false;
  }
  resume(log, progress);
  return true;
}

void LogFile::resume(const fs::path& log, Progress progress) {
  const fs::path source = log.parent_path();
  fs::path path = folder_ / log.filename();
  if (path != log) {
    move_aside();
    if (format_.attachments != nullptr && is_there(source / format_.attachments))
      move(source / format_.attachments, folder_ / format_.attachments);
    move(log, path);
    rmdir(source.c_str());  // only if that was all it held
  }
  Descriptor file = open_locked(path, 0);
  if (lseek(file.number(), 0, SEEK_END) != progress.bytes) {
    check(ftruncate(file.number(), progress.bytes) == 0, path);
    const fs::path renamed = folder_ / format_.name(path.filename());
    if (!is_there(renamed)) move(std::exchange(path, renamed), renamed);
  }
  path_ = path;
  file_ = std::move(file);
  written_ = progress;
}

std::vector<fs::path> LogFile::logs_in(const fs::path& folder) const {
  std::vector<fs::path> logs = entries(folder);
  std::erase_if(logs, [&](const fs::path& path) {
    std::error_code error;
    return !format_.is_log(path.filename()) || !is_regular_file(path, error);
  });
  return logs;
}

// The log has been moved aside if another run came between, or if this one logged before it loaded.
fs::path LogFile::find(Progress progress) const {
  std::vector<fs::path> folders{folder_};
  for (const int number : aside_numbers(folder_)) folders.push_back(aside(folder_, number));
  for (const fs::path& folder : folders) {
    for (const fs::path& log : logs_in(folder)) {
      if (crc_of_start(log, progress.bytes) == progress.crc) return log;
    }
  }
  return {};
}

void LogFile::move_aside() const {
  std::vector<fs::path> paths = logs_in(folder_);
  for (const fs::path& log : paths) {
    if (access(log.c_str(), W_OK) == 0) open_locked(log, 0);
  }
  if (format_.attachments != nullptr && is_there(folder_ / format_.attachments))
    paths.insert(paths.begin(), folder_ / format_.attachments);
  if (paths.empty()) return;

  // Counting only this kind of log keeps together those of trackers that share the folder.
  const std::vector<int> numbers = aside_numbers(folder_);
  const auto last = std::ranges::find_if(numbers, [&](int n) { return !logs_in(aside(folder_, n)).empty(); });
  int64_t number = last == numbers.end() ? 1 : int64_t{*last} + 1;
  const auto is_taken = [&](const fs::path& path) {
    return is_there(aside(folder_, number) / path.filename());
  };
  while (std::ranges::any_of(paths, is_taken)) ++number;

  const fs::path target = aside(folder_, number);
  std::error_code error;
  create_directory(target, error);
  check(error, target);
  for (const fs::path& path : paths) move(path, target / path.filename());
}

void LogFile::move(const fs::path& from, const fs::path& to) const {
  std::error_code error;
  rename(from, to, error);
  if (error)
    fail(format_.op, ": cannot move '", from.string(), "' to '", to.string(), "': ", error.message());
}

LogFile::Descriptor LogFile::open_locked(const fs::path& path, int flags) const {
  Descriptor file(open(path.c_str(), O_WRONLY | O_CLOEXEC | flags, 0666));
  check(file.is_open(), path);
  // A file system without locks fails in another way, and is trusted.
  if (flock(file.number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail(format_.op, ": another tracker is writing '", path.string(),
         "'; give each run a folder of its own, and log from one rank only");
  }
  return file;
}

void LogFile::check(bool succeeded, const fs::path& path) const {
  if (!succeeded) check(std::error_code(errno, std::generic_category()), path);
}

void LogFile::check(const std::error_code& error, const fs::path& path) const {
  if (error) fail(format_.op, ": cannot write '", path.string(), "': ", error.message());
}

}  // namespace lockstep::detail
