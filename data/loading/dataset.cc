#include <lockstep/data/dataset.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::data {

using detail::fail;

TensorDataset::TensorDataset(std::vector<Tensor> tensors) : tensors_(std::move(tensors)) {
  if (tensors_.empty()) fail("TensorDataset: the list of tensors is empty");
  for (size_t k = 0; k < tensors_.size(); ++k) {
    if (!tensors_[k].defined()) fail("TensorDataset: tensor ", k, " is undefined");
    if (tensors_[k].dim() == 0) fail("TensorDataset: tensor ", k, " is 0-d; it needs one row per sample");
    if (tensors_[k].size(0) != size()) {
      fail("TensorDataset: tensor ", k, " has shape ", tensors_[k].shape(), " and tensor 0 has ",
           tensors_[0].shape(), "; each needs one row per sample");
    }
  }
}

int64_t TensorDataset::size() const { return tensors_.empty() ? 0 : tensors_[0].size(0); }

Sample TensorDataset::get(int64_t index) const {
  if (index < 0 || index >= size())
    fail("TensorDataset: index ", index, " is out of range; it must be at least 0 and below ", size());
  Sample sample;
  sample.reserve(tensors_.size());
  for (const Tensor& tensor : tensors_) sample.push_back(tensor[index]);
  return sample;
}

}  // namespace lockstep::data
