#include <algorithm>

#include <lockstep/core/elementwise.h>
#include <lockstep/core/joining.h>
#include <lockstep/dist/replicas/equalize.h>
#include <lockstep/dist/transport/group.h>

namespace lockstep::detail {
namespace {

constexpr size_t kParcelBytes = size_t{4} << 20;
constexpr int64_t kGpuLag = 8;  // steps

void broadcast_parcel(Group& group, const std::vector<Tensor>& tensors) {
  const Tensor& first = tensors.front();
  const bool is_bool = first.dtype() == DType::Bool;
  if (tensors.size() == 1 && first.is_contiguous() && !is_bool) {
    group.start_broadcast(first, 0);
    group.join();
    ++version(first);
    return;
  }
  std::vector<Tensor> parts;
  parts.reserve(tensors.size());
  for (const Tensor& tensor : tensors) parts.push_back(tensor.reshape(-1));
  const Tensor flat = cat(parts).to(is_bool ? DType::U8 : first.dtype());
  group.start_broadcast(flat, 0);
  group.join();
  int64_t offset = 0;
  for (const Tensor& tensor : tensors) {
    tensor.copy_(flat.slice(0, offset, offset + tensor.numel()).view(tensor.shape()));
    offset += tensor.numel();
  }
}

/// An integer sum, which unlike a floating-point one does not depend on its order.
Tensor checksum(const Tensor& parameter) {
  const Tensor dense = parameter.contiguous();
  const DType word = element_size(dense.dtype()) >= 4 ? DType::I32 : DType::U8;
  const auto words = static_cast<int64_t>(byte_size(dense) / element_size(word));
  return borrow(data(dense), words, word, dense.device(), dense.impl().storage).sum();
}

}  // namespace

void broadcast_from_first(Group& group, const std::vector<Tensor>& tensors) {
  struct Parcel {
    std::vector<Tensor> tensors;
    size_t bytes = 0;
  };
  std::vector<Parcel> parcels;
  for (const Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    auto parcel = std::ranges::find_if(parcels, [&](const Parcel& other) {
      return other.tensors.front().device() == tensor.device() &&
             other.tensors.front().dtype() == tensor.dtype() &&
             other.bytes + byte_size(tensor) <= kParcelBytes;
    });
    if (parcel == parcels.end()) parcel = parcels.emplace(parcel);
    parcel->tensors.push_back(tensor);
    parcel->bytes += byte_size(tensor);
  }
  for (const Parcel& parcel : parcels) broadcast_parcel(group, parcel.tensors);
}

void DriftCheck::start(Group& group, const std::vector<Tensor>& parameters) {
  const Device device = parameters.front().device();
  Question question;
  std::vector<Tensor> checksums;
  for (const Tensor& parameter : parameters) {
    question.names.push_back(parameter.name());
    checksums.push_back(checksum(parameter).to(device));
  }
  const Tensor own = stack(checksums);
  const Tensor extremes = stack({own, -own}, 1);
  group.start_all_reduce(extremes, dist::ReduceOp::Max);
  group.join();
  question.extremes = kernels::runtime(device).start_read(data(extremes), byte_size(extremes));
  question.due = polls_ + (device.is_cuda() ? kGpuLag : 0);
  questions_.push_back(std::move(question));
}

std::optional<std::string> DriftCheck::poll() {
  for (; !questions_.empty() && questions_.front().due <= polls_; questions_.pop_front()) {
    const Question& question = questions_.front();
    const auto* extremes = static_cast<const int64_t*>(question.extremes->wait());
    for (size_t i = 0; i < question.names.size(); ++i) {
      if (extremes[2 * i] == -extremes[2 * i + 1]) continue;
      std::string name = question.names[i];
      questions_.clear();
      return name;
    }
  }
  ++polls_;
  return {};
}

}  // namespace lockstep::detail
