#include <algorithm>
#include <cmath>

#include <lockstep/core/elementwise.h>
#include <lockstep/core/io/files.h>
#include <lockstep/core/io/safetensors.h>
#include <lockstep/core/ops/loading.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/modes.h>
#include <lockstep/hub/folder/json_file.h>
#include <lockstep/hub/weights.h>

namespace lockstep {

struct detail::StoredTensor {
  std::shared_ptr<SafetensorsFile> file;
  SafetensorsFile::Entry entry;

  int64_t rows() const { return entry.shape.empty() ? 1 : entry.shape[0]; }

  /// Calls `take(first, last)` for ranges of the first dimension that hold about 4 MiB in f32.
  template <class Take>
  void for_each_piece(const Take& take) const {
    if (entry.shape.numel() == 0) return;
    const int64_t step = std::max<int64_t>((1 << 20) / (entry.shape.numel() / rows()), 1);
    for (int64_t first = 0; first < rows(); first += step) take(first, std::min(first + step, rows()));
  }

  Tensor read_rows(int64_t first, int64_t last) const {
    Shape shape = entry.shape;
    if (!shape.empty()) shape[0] = last - first;
    return file->read(entry, shape, first * (entry.shape.numel() / rows()));
  }
};

namespace hub {

using namespace detail;
namespace fs = std::filesystem;

namespace {

constexpr const char* kWholeFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";
constexpr size_t kMostShards = 512;

using StoredTensors = std::map<std::string, std::shared_ptr<const StoredTensor>>;

StoredTensors open_tensors(const fs::path& path) {
  const auto file = std::make_shared<SafetensorsFile>(path);
  StoredTensors tensors;
  for (const auto& entry : file->entries())
    tensors[entry.name] = std::make_shared<StoredTensor>(StoredTensor{file, entry});
  return tensors;
}

StoredTensors open_shards(const fs::path& folder) {
  const JsonFile index(folder / kIndexFile, 32);
  const Json& places = member(index.root, "weight_map");
  if (!places.is_object()) fail(index.name, " has no weight_map");
  std::map<std::string, StoredTensors> shards;
  StoredTensors tensors;
  for (const auto& [name, place] : places.items()) {
    // Only the name is checked, so the links of a hub cache, which lead out of the folder, work.
    const std::string shard = place.is_string() ? place.get<std::string>() : "";
    if (!shard.ends_with(".safetensors") || shard.find_first_of(std::string_view("/\0", 2)) != shard.npos)
      fail(index.name, " puts ", shown(name), " in ", shown(place),
           ", but may name only .safetensors files of its own folder");
    if (!shards.contains(shard)) shards[shard] = open_tensors(folder / shard);
    if (shards.size() > kMostShards) fail(index.name, " names more than ", kMostShards, " shards");
    if (!tensors.insert(shards[shard].extract(name)).inserted)
      fail(index.name, " puts ", shown(name), " in ", shard, ", which does not have it");
  }
  for (const auto& [shard, unlisted] : shards) {
    for (const auto& [name, tensor] : unlisted) {
      if (!tensors.contains(name))
        fail(index.name, " does not list ", shown(name), ", which ", shard, " has");
    }
  }
  return tensors;
}

[[noreturn]] void refuse_folder_without_weights(const fs::path& folder) {
  std::error_code error;
  for (const std::string& name : list_folder(folder, error)) {
    if (name.starts_with("pytorch_model") || name.ends_with(".pt") || name.ends_with(".pth")) {
      fail(folder.string(), " has ", name, " but no ", kWholeFile,
           ". Pickles can run code, and are not read. ",
           "Convert it in Python: load it with from_pretrained(folder), and call save_pretrained(folder)");
    }
  }
  fail(folder.string(), " has neither ", kWholeFile, " nor ", kIndexFile);
}

/// The view of a model's tensor that has the files' layout.
Tensor as_stored(const std::string& name, const Tensor& tensor, const WeightOptions& options) {
  const auto ends_name = [&](const std::string& end) { return name.ends_with(end); };
  return tensor.dim() == 2 && std::ranges::any_of(options.transposed, ends_name) ? tensor.transpose(0, 1)
                                                                                 : tensor;
}

}  // namespace

Weights::Weights(const fs::path& folder) {
  check_model_folder(folder);
  // With both, `transformers` also takes the whole file.
  const bool is_whole = is_present(folder / kWholeFile);
  if (!is_whole && !is_present(folder / kIndexFile)) refuse_folder_without_weights(folder);
  source_ = folder / (is_whole ? kWholeFile : kIndexFile);
  tensors_ = is_whole ? open_tensors(source_) : open_shards(folder);
}

const StoredTensor& Weights::at(const std::string& name) const {
  if (!contains(name)) fail(source_, " has no ", name);
  return *tensors_.at(name);
}

std::vector<std::string> Weights::names() const {
  std::vector<std::string> all;
  all.reserve(tensors_.size());
  for (const auto& [name, tensor] : tensors_) all.push_back(name);
  return all;
}

int64_t Weights::numel() const {
  int64_t count = 0;
  for (const auto& [name, tensor] : tensors_) count += tensor->entry.shape.numel();
  return count;
}

Tensor Weights::get(const std::string& name) const {
  const StoredTensor& stored = at(name);
  return stored.file->read(stored.entry, stored.entry.shape);
}

bool Weights::equal(const std::string& a, const std::string& b) const {
  bool alike = at(a).entry.shape == at(b).entry.shape;
  at(a).for_each_piece([&](int64_t first, int64_t last) {
    alike = alike && (at(a).read_rows(first, last) == at(b).read_rows(first, last)).all().item<bool>();
  });
  return alike;
}

void Weights::rename(const std::string& from, const std::string& to) {
  if (from == to || !contains(from)) return;
  if (contains(to)) fail(source_, " has both ", from, " and ", to);
  tensors_[to] = tensors_.extract(from).mapped();
}

void Weights::load_into(nn::Module& model, const WeightOptions& options) const {
  const auto modes = plain_modes();
  const StateDict own = model.state_dict();
  const std::string mismatch = source_ + " does not match config.json: ";

  // Each of the model's tensors comes from the first of its names that the files have.
  std::map<TensorIdentity, std::string> sources;
  std::vector<std::string> unexpected;
  for (const auto& [name, stored] : tensors_) {
    if (!own.contains(name)) {
      unexpected.push_back(name);
      continue;
    }
    const Tensor target = as_stored(name, own.at(name), options);
    if (is_floating_point(target.dtype()) && !is_floating_point(stored->entry.dtype))
      fail(source_, ": ", name, " is ", stored->entry.dtype, "; quantized models are not supported");
    if (target.shape() != stored->entry.shape)
      fail(mismatch, name, " is ", stored->entry.shape, ", but the model needs ", target.shape());
    const auto [first, is_first] = sources.emplace(identity_of(own.at(name)), name);
    if (!is_first && !equal(first->second, name))
      fail(mismatch, first->second, " differs from ", name, ", but the model ties the two");
  }
  std::vector<std::string> missing;
  for (const auto& [name, tensor] : own) {
    if (!sources.contains(identity_of(tensor))) missing.push_back(name);
  }
  if (!missing.empty()) fail(mismatch, "it lacks ", list_names(missing));
  if (!unexpected.empty()) fail(mismatch, "the model has no place for ", list_names(unexpected));

  for (const auto& source : sources) {
    const std::string& name = source.second;
    const Tensor target = as_stored(name, own.at(name), options);
    at(name).for_each_piece([&](int64_t first, int64_t last) {
      const Tensor piece = at(name).read_rows(first, last).to(target.dtype());
      if (!std::isfinite(piece.amax().item()) || !std::isfinite(piece.amin().item()))
        fail(source_, ": ", name, " holds NaN or infinity as ", target.dtype());
      (target.dim() == 0 ? target : target.slice(0, first, last)).copy_(piece);
    });
  }
}

void save_pretrained(const nn::Module& model, const Config& config, const fs::path& folder,
                     const WeightOptions& options) {
  const auto modes = plain_modes();
  StateDict tensors;
  const nn::NamedTensors parameters = model.named_parameters();
  for (const nn::NamedTensors& kind : {parameters, model.named_buffers()}) {
    for (const auto& [name, tensor] : kind) tensors[name] = as_stored(name, tensor.detach(), options);
  }
  // `transformers` loads a model in the dtype that its configuration names.
  Config described = config;
  const auto are_all = [&](DType dtype) {
    return std::ranges::all_of(parameters, [&](const auto& named) { return named.second.dtype() == dtype; });
  };
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.contains(key))
      described.set(key, are_all(DType::BF16) ? "bfloat16" : are_all(DType::F16) ? "float16" : "float32");
  }
  create_model_folder(folder);
  described.save(folder / "config.json");
  write_safetensors("save_pretrained", tensors, folder / kWholeFile, {}, {});
}

}  // namespace hub
}  // namespace lockstep
