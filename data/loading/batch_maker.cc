#include <cstring>
#include <typeinfo>

#include <lockstep/core/joining.h>
#include <lockstep/core/random.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/modes.h>
#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/data/loading/batch_maker.h>
#include <lockstep/kernels/runtime/config.h>

namespace lockstep::detail {
namespace {

using Indices = std::vector<int64_t>;
using Tensors = std::vector<Tensor>;

Tensor allocate_rows(const Tensor& like, int64_t rows) {
  Shape shape = like.shape();
  shape[0] = rows;
  return allocate("DataLoader", shape, like.dtype(), like.device());
}

Tensor gather_rows(const Tensor& source, const Indices& indices) {
  if (source.device().is_cuda() || !source.is_contiguous() || source.numel() == 0)
    return source.index_select(0, tensor(indices, {.device = source.device()}));
  // `index_select` finds each element on its own.
  Tensor rows = allocate_rows(source, std::ssize(indices));
  const size_t bytes = byte_size(source) / source.size(0);
  for (size_t i = 0; i < indices.size(); ++i)
    std::memcpy(data<char>(rows) + i * bytes, data<char>(source) + indices[i] * bytes, bytes);
  return rows;
}

Tensors stack_samples(const std::vector<data::Sample>& samples, const Indices& indices) {
  const data::Sample& first = samples[0];
  std::vector<Tensors> columns(first.size());
  for (size_t i = 0; i < samples.size(); ++i) {
    if (samples[i].size() != first.size()) {
      fail("DataLoader: sample ", indices[i], " has ", samples[i].size(), " tensors and sample ", indices[0],
           " has ", first.size(), "; make them alike, or give a collate_fn");
    }
    for (size_t k = 0; k < first.size(); ++k) {
      const Tensor& x = samples[i][k];
      if (!x.defined()) fail("DataLoader: tensor ", k, " of sample ", indices[i], " is undefined");
      if (x.shape() != first[k].shape() || x.dtype() != first[k].dtype()) {
        fail("DataLoader: tensor ", k, " is ", x.dtype(), " ", x.shape(), " in sample ", indices[i], " but ",
             first[k].dtype(), " ", first[k].shape(), " in sample ", indices[0],
             "; make them alike, or give a collate_fn that pads them");
      }
      columns[k].push_back(x);
    }
  }
  Tensors tensors;
  tensors.reserve(columns.size());
  for (const Tensors& column : columns) tensors.push_back(stack(column));
  return tensors;
}

void check_collated(const Tensors& tensors, int64_t rows) {
  for (size_t k = 0; k < tensors.size(); ++k) {
    if (!tensors[k].defined()) fail("DataLoader: tensor ", k, " from collate_fn is undefined");
    if (tensors[k].dim() == 0 || tensors[k].size(0) != rows) {
      fail("DataLoader: tensor ", k, " from collate_fn has shape ", tensors[k].shape(), " for ", rows,
           " samples; it needs one row per sample");
    }
  }
}

Tensors read(const BatchMaker& maker, int64_t epoch, const Indices& indices,
             const std::atomic<bool>& abandoned) {
  const data::Dataset& dataset = *maker.dataset;
  // Not for a class derived from it, whose `get` may do more.
  if (!maker.collate_fn && typeid(dataset) == typeid(data::TensorDataset)) {
    Tensors tensors = static_cast<const data::TensorDataset&>(dataset).tensors();
    for (Tensor& x : tensors) x = gather_rows(x, indices);
    return tensors;
  }

  std::vector<data::Sample> samples;
  samples.reserve(indices.size());
  for (const int64_t index : indices) {
    if (abandoned) return {};
    const GeneratorGuard random{Generator(maker.order.sample_seed(epoch, index))};
    samples.push_back(dataset.get(index));
  }
  if (!maker.collate_fn) return stack_samples(samples, indices);
  const GeneratorGuard random{Generator(maker.order.collate_seed(epoch, indices[0]))};
  Tensors tensors = maker.collate_fn(samples);
  check_collated(tensors, std::ssize(samples));
  return tensors;
}

}  // namespace

StagedBatch::StagedBatch(data::Batch batch, std::optional<Device> device) : batch_(std::move(batch)) {
  for (Tensor& x : batch_.tensors) {
    x = x.detach();
    if (!device || x.device() == *device) continue;
    x = x.to(Device::cpu());
    if constexpr (kernels::kWithCuda) {
      if (device->is_cpu()) continue;
      const Tensor host = x.contiguous();
      kernels::cuda::Upload upload = kernels::cuda::start_upload(*device, data(host), byte_size(host));
      x = borrow(upload.buffer.data(), host.shape(), host.dtype(), *device);
      uploads_.emplace_back(x, std::move(upload));
    }
  }
}

data::Batch StagedBatch::deliver() && {
  if constexpr (kernels::kWithCuda) {
    for (auto& [x, upload] : uploads_)
      x.impl().storage->buffer = kernels::cuda::finish_upload(x.device(), std::move(upload));
  }
  return std::move(batch_);
}

StagedBatch BatchMaker::make(DataPosition at, const std::atomic<bool>& abandoned) const {
  const auto modes = plain_modes();
  data::Batch batch{.indices = order.indices(at)};
  if (batch.size() > 0) {
    batch.tensors = read(*this, at.epoch, batch.indices, abandoned);
  } else {
    // Only a real sample can tell the dtypes and shapes.
    batch.tensors = read(*this, at.epoch, {order.index(at)}, abandoned);
    for (Tensor& x : batch.tensors) x = allocate_rows(x, 0);
  }
  return {std::move(batch), device};
}

}  // namespace lockstep::detail
