#include <algorithm>
#include <charconv>
#include <iostream>

#include <fcntl.h>
#include <sys/file.h>

#include <lockstep/core/creation.h>
#include <lockstep/core/io/previous.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/runtime/fork.h>
#include <lockstep/training/tracking/log_file.h>

namespace lockstep::detail {

namespace fs = std::filesystem;

namespace {

bool starts_with_digest(const fs::path& file, FileDigest expected) {
  FileDigest digest;
  const auto add = [&](const char* bytes, size_t size) { digest.add(bytes, size); };
  return read_in_pieces(file, expected.bytes, add) == nullptr && digest.crc32 == expected.crc32;
}

}  // namespace

LogFile::LogFile(const LogFormat& format, const fs::path& folder) : format_(format) {
  if (folder.empty()) fail(format_.op, ": the folder's name is empty; use \".\" for the current one");
  std::error_code error;
  folder_ = absolute(folder, error);
  check(error, folder);
}

int64_t LogFile::end() {
  if (!file_) begin();
  if (written_.bytes == 0 && format_.header != nullptr) write(format_.header());
  return static_cast<int64_t>(written_.bytes);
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
  const auto start = static_cast<off_t>(written_.bytes);
  if (lseek(file_.get(), start, SEEK_SET) < 0 || !file_.write_all(bytes)) {
    const std::error_code error = last_error();
    // If this fails too, the next record overwrites the fragment.
    std::ignore = ftruncate(file_.get(), start);
    check(error, path_);
  }
  written_.add(bytes.data(), bytes.size());
}

void LogFile::sync() {
  if (synced_ == written_.bytes) return;
  if (fdatasync(file_.get()) != 0) check(last_error(), path_);
  if (synced_ == 0) check(sync_folder(folder_), folder_);
  synced_ = written_.bytes;
}

StateDict LogFile::state_dict() {
  sync();
  return {{"bytes", tensor(static_cast<int64_t>(written_.bytes))},
          {"crc32", tensor(int64_t{written_.crc32})}};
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
  const FileDigest saved{static_cast<uint64_t>(number("bytes", INT64_MAX)),
                         static_cast<uint32_t>(number("crc32", UINT32_MAX))};

  file_ = {};
  written_ = {};
  synced_ = 0;
  if (saved.bytes == 0) return false;
  const fs::path log = find(saved);
  if (log.empty()) {
    std::cerr << concat(format_.op, ": the log in '", folder_.string(),
                        "' is missing, shorter than when the state was saved, or another run's; starting a "
                        "new one, and keeping any old one in previous-N\n");
    return false;
  }
  resume(log, saved);
  return true;
}

void LogFile::resume(const fs::path& log, FileDigest saved) {
  const fs::path source = log.parent_path();
  fs::path path = folder_ / log.filename();
  if (path != log) {
    move_aside();
    if (format_.attachments != nullptr && is_present(source / format_.attachments))
      move_file(format_.op, source / format_.attachments, folder_ / format_.attachments);
    move_file(format_.op, log, path);
    rmdir(source.c_str());  // only if that was all it held
  }
  FileDescriptor file = open_locked(path, 0);
  if (const auto end = static_cast<off_t>(saved.bytes); lseek(file.get(), 0, SEEK_END) != end) {
    if (ftruncate(file.get(), end) != 0) check(last_error(), path);
    const fs::path renamed = folder_ / format_.name(path.filename());
    if (!is_present(renamed)) move_file(format_.op, std::exchange(path, renamed), renamed);
  }
  path_ = path;
  file_ = std::move(file);
  written_ = saved;
}

std::vector<fs::path> LogFile::logs_in(const fs::path& folder) const {
  std::vector<fs::path> logs;
  std::error_code ignored;
  for (const std::string& name : list_folder(folder, ignored)) {
    if (format_.is_log(name) && is_regular_file(folder / name, ignored)) logs.push_back(folder / name);
  }
  return logs;
}

// The log has been moved aside if another run came between, or if this one logged before it loaded.
fs::path LogFile::find(FileDigest saved) const {
  std::vector<fs::path> folders = previous_folders(folder_);
  folders.insert(folders.begin(), folder_);
  for (const fs::path& folder : folders) {
    for (const fs::path& log : logs_in(folder)) {
      if (starts_with_digest(log, saved)) return log;
    }
  }
  return {};
}

void LogFile::move_aside() const {
  std::vector<std::string> names;
  if (format_.attachments != nullptr && is_present(folder_ / format_.attachments))
    names.emplace_back(format_.attachments);
  for (const fs::path& log : logs_in(folder_)) {
    if (access(log.c_str(), W_OK) == 0) open_locked(log, 0);
    names.push_back(log.filename());
  }
  if (!names.empty()) move_to_previous(format_.op, folder_, names, format_.is_log);
}

FileDescriptor LogFile::open_locked(const fs::path& path, int flags) const {
  FileDescriptor file(open(path.c_str(), O_WRONLY | O_CLOEXEC | flags, 0666));
  if (!file) check(last_error(), path);
  // A file system without locks fails in another way, and is trusted.
  if (flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail(format_.op, ": another tracker is writing '", path.string(),
         "'; give each run a folder of its own, and log from one rank only");
  }
  ForkState::get().close_in_children(file.get());
  return file;
}

void LogFile::check(const std::error_code& error, const fs::path& path) const {
  if (error) fail(format_.op, ": cannot write '", path.string(), "': ", error.message());
}

}  // namespace lockstep::detail
