#include <algorithm>
#include <iostream>
#include <sstream>

#include <lockstep/core/io/safetensors.h>
#include <lockstep/core/safetensors.h>
#include <lockstep/core/tensor/modes.h>
#include <lockstep/dist/transport/group.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/training/saves/restore.h>
#include <lockstep/training/saves/save_folder.h>
#include <lockstep/training/saves/save_state.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

fs::path file_in(const fs::path& save, const std::string& name) { return save / (name + ".safetensors"); }

/// What all ranks must have prepared. Trackers may be on rank 0 alone.
std::string describe(const Prepared& prepared) {
  std::string text;
  for (const auto& [name, object] : prepared) {
    if (!std::holds_alternative<training::Tracker*>(object))
      text += concat(text.empty() ? "" : ", ", kind_of(object), " '", name, "'");
  }
  return text.empty() ? "nothing" : text;
}

/// Returns the digests as text, for rank 0.
std::string write_files(const Snapshot& snapshot, const fs::path& draft) {
  if (std::error_code ignored; !is_directory(draft, ignored)) {
    fail("save_state: cannot see '", draft.string(),
         "', which rank 0 has made; all ranks need the same folder, on a file system that they share");
  }
  std::string digests;
  for (const auto& [name, tensors] : snapshot.files) {
    FileDigest digest;
    write_safetensors(
        "save_state", tensors, file_in(draft, name), {},
        [&](const void* bytes, size_t size) { digest.add(bytes, size); }, snapshot.placeholders);
    digests += concat(name, ' ', std::to_string(digest.bytes), ' ', std::to_string(digest.crc32), '\n');
  }
  return digests;
}

/// Collective. Rank 0 writes a sharded optimizer's state as whole tensors, which the ranks gather one at a
/// time. So the save is the same as without sharding, and no rank ever holds all of the state.
std::string write_own_files(const dist::ProcessGroup& group, const Snapshot& snapshot,
                            const fs::path& draft) {
  if (group.rank() != 0) {
    serve_gathers(group, snapshot);
    return write_files(snapshot, draft);
  }
  std::string digests;
  std::exception_ptr failure;
  try {
    digests = write_files(snapshot, draft);
  } catch (const dist::MismatchError&) {
    throw;  // from a gather, so every rank has it already
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  serve_gathers(group, snapshot);
  if (failure) std::rethrow_exception(failure);
  return digests;
}

void add_digests(Manifest& manifest, const std::string& digests) {
  std::istringstream lines(digests);
  FileDigest digest;
  for (std::string name; lines >> name >> digest.bytes >> digest.crc32;) manifest.files[name] = digest;
}

/// Leaves the moments in the file, so that each is read only when it is needed, and only this rank's share.
StateDict read_optimizer(const fs::path& path, Placeholders& placeholders) {
  const auto file = std::make_shared<SafetensorsFile>(path);
  StateDict state;
  for (const SafetensorsFile::Entry& entry : file->entries()) {
    const bool is_moment = entry.shape.numel() > 1 && entry.name.find('/') != std::string::npos &&
                           !entry.name.ends_with(concat('/', kValueKey));
    const auto read = [file, &entry](int64_t first, int64_t count) {
      return file->read(entry, count, first);
    };
    state[entry.name] =
        is_moment ? placeholders.add(entry.shape, entry.dtype, read) : file->read(entry, entry.shape);
  }
  return state;
}

/// Reads the files that this rank needs. A rank that the save did not have gets those of rank 0.
Snapshot read_files(const fs::path& save, int rank) {
  Snapshot snapshot{.manifest = read_manifest(save)};
  const std::string own = rank_file(rank < snapshot.manifest.world_size ? rank : 0);
  for (const auto& [name, digest] : snapshot.manifest.files) {
    if (!snapshot.manifest.objects.contains(name) && name != kScalerFile && name != own) continue;
    verify(file_in(save, name), digest);
    const auto object = snapshot.manifest.objects.find(name);
    const bool is_optimizer = object != snapshot.manifest.objects.end() && object->second == "optimizer";
    snapshot.files[name] = is_optimizer ? read_optimizer(file_in(save, name), snapshot.placeholders)
                                        : load_safetensors(file_in(save, name));
  }
  return snapshot;
}

/// As rank 0 sees them.
std::vector<fs::path> agree_on_saves(const char* op, const dist::ProcessGroup& group, const fs::path& folder,
                                     bool report) {
  const Answers lists = group.impl().gather_results(op, [&] {
    std::string names;
    if (group.rank() != 0) return names;
    for (const std::string& name : find_saves(op, folder, report)) names += name + '\n';
    return names;
  });
  std::istringstream lines(payload_of(lists, 0));
  std::vector<fs::path> saves;
  for (std::string name; std::getline(lines, name);) saves.push_back(name.empty() ? folder : folder / name);
  return saves;
}

}  // namespace

fs::path save_run(const RunState& run, SaveFolders& folders, const fs::path& folder, int64_t keep) {
  const auto modes = plain_modes();
  Group& group = run.group.impl();
  const bool is_first = group.rank() == 0;
  Snapshot snapshot;
  group.run_on_all(concat("save_state at step ", run.steps, " of ", describe(run.prepared)),
                   [&] { snapshot = take_snapshot(run); });
  const Answers names = group.gather_results("save_state", [&] {
    if (is_first && folder.empty()) fail("save_state: the folder's name is empty");
    return is_first ? folders[folder].begin_save() : "";
  });
  const std::string& name = payload_of(names, 0);
  const fs::path draft = draft_path(folder, name);
  try {
    const Answers digests =
        group.gather_results("save_state", [&] { return write_own_files(run.group, snapshot, draft); });
    for (const Answer& answer : digests) add_digests(snapshot.manifest, answer.payload);
    group.run_on_all("save_state", [&] {
      if (!is_first) return;
      write_manifest(snapshot.manifest, draft);
      folders[folder].publish(name);
      folders[folder].prune(keep);
    });
  } catch (...) {
    if (is_first) discard_draft(folder, name);
    throw;
  }
  return folder / name;
}

void load_run(const RunState& run, SaveFolders& folders, const fs::path& folder) {
  const auto modes = plain_modes();
  const std::vector<fs::path> saves = agree_on_saves("load_state", run.group, folder, true);
  if (saves.empty())
    fail("load_state: there is no save in '", folder.string(), "'; has_state() tells whether there is one");

  std::string all_damage;
  std::vector<std::string> damaged;
  for (size_t i = 0; i < saves.size(); ++i) {
    Snapshot snapshot;
    const Answers reports =
        run.group.impl().gather_results("load_state of " + describe(run.prepared), [&]() -> std::string {
          try {
            snapshot = read_files(saves[i], run.group.rank());
            return {};
          } catch (const DamagedSave& damage) {
            return damage.what() + (run.group.rank() == 0 ? "" : concat(" on rank ", run.group.rank()));
          }
        });
    const auto damage = std::ranges::find_if_not(reports, &std::string::empty, &Answer::payload);
    // A path that ends in a slash, or in a link, has the save's own name only once it is resolved.
    std::error_code ignored;
    const fs::path save = saves[i] == folder ? canonical(folder, ignored) : saves[i];
    if (damage == reports.end()) {
      const uint32_t checksum = snapshot.manifest.crc32;
      restore(run, std::move(snapshot), saves[i]);
      if (run.group.rank() == 0) folders[save.parent_path()].note_load(save.filename(), checksum, damaged);
      return;
    }
    damaged.push_back(save.filename());
    all_damage += (all_damage.empty() ? "" : "; ") + damage->payload;
    if (run.group.rank() == 0 && i + 1 < saves.size())
      std::cerr << concat("lockstep: ", damage->payload, "; trying '", saves[i + 1].string(), "' instead\n");
  }
  fail("load_state: there is no intact save in '", folder.string(), "': ", all_damage);
}

bool has_save(const dist::ProcessGroup& group, const fs::path& folder) {
  return !agree_on_saves("has_state", group, folder, false).empty();
}

}  // namespace lockstep::detail
