#pragma once

#include <lockstep/hub/config.h>
#include <lockstep/nn/module.h>

namespace lockstep::detail {
struct StoredTensor;
}

namespace lockstep::hub {

struct WeightOptions {
  /// The ends of the names of matrices that the files hold transposed, as those of GPT-2's layers are.
  std::vector<std::string> transposed = {};
};

/// The tensors of a folder's model.safetensors, or of the shards that its index names. Opening reads only
/// their headers. `rename` and `erase` change this object, and never the files.
class Weights {
 public:
  explicit Weights(const std::filesystem::path& folder);

  /// Sorted.
  std::vector<std::string> names() const;
  bool contains(const std::string& name) const { return tensors_.contains(name); }
  /// The elements of all the tensors. Check a configuration's sizes against it before building the model.
  int64_t numel() const;
  /// Reads one tensor, as it is stored.
  Tensor get(const std::string& name) const;
  /// Whether two tensors have the same shape and values, as copies of a tied one do.
  bool equal(const std::string& a, const std::string& b) const;

  /// Both do nothing if there is no such tensor.
  void rename(const std::string& from, const std::string& to);
  void erase(const std::string& name) { tensors_.erase(name); }

  /// Copies them into a model of any dtype on any device, 4 MiB at a time. Tied tensors need only one of
  /// their names. Missing or unexpected names and wrong shapes are errors that change nothing. So are weights
  /// that are quantized; those that are not finite are found only on the way.
  void load_into(nn::Module& model, const WeightOptions& options = {}) const;

 private:
  const detail::StoredTensor& at(const std::string& name) const;

  std::string source_;
  std::map<std::string, std::shared_ptr<const detail::StoredTensor>> tensors_;
};

/// Writes config.json and model.safetensors into `folder`, which it creates. Tied tensors are stored once,
/// under their first name, and the configuration's dtype becomes that of the weights.
void save_pretrained(const nn::Module& model, const Config& config, const std::filesystem::path& folder,
                     const WeightOptions& options = {});

}  // namespace lockstep::hub
