// Small models and checks for the tests of data parallelism.
#pragma once

#include "support/ranks.h"
#include "support/support.h"

namespace lockstep::test {

using Group = const dist::ProcessGroup&;

/// Two scalar parameters, on the device under test.
struct Pair : nn::Module {
  Tensor& a = parameter("a", vec({1}));
  Tensor& b = parameter("b", vec({1}));
};

/// A loss whose gradient is `slope`.
inline Tensor sloped(In parameter, double slope) { return (parameter * slope).sum(); }

/// 4 inputs, 2 outputs. The same seed gives the same weights.
inline nn::Sequential small_net(uint64_t seed = 0, bool batch_norm = false) {
  const GeneratorGuard guard{Generator(seed)};
  nn::Sequential net(nn::Linear(4, 6));
  if (batch_norm) net.append(nn::BatchNorm1d(6));
  net.append(nn::Tanh());
  net.append(nn::Linear(6, 2));
  net.to(device());
  return net;
}

/// Buckets that hold about one of its layers each.
constexpr dist::DataParallelOptions kTinyBuckets{.bucket_cap_mb = 1e-4};

/// This rank's equal part of a batch.
inline Tensor own_rows(Group group, In batch) {
  const int64_t rows = batch.size(0) / group.world_size();
  return batch.slice(0, group.rank() * rows, (group.rank() + 1) * rows);
}

inline Tensor flat_weights(const nn::Module& model) {
  Tensors parts;
  for (const Tensor& parameter : model.parameters()) parts.push_back(parameter.detach().flatten());
  return cat(parts);
}

/// Collective: whether every rank holds the same bits.
inline Verdict same_on_all(Group group, In value) {
  const Tensors all = group.all_gather(value.detach().reshape(-1));
  for (const Tensor& other : all) {
    if (Verdict verdict = identical(other, all.front()); !verdict) return verdict;
  }
  return testing::AssertionSuccess();
}

inline Verdict same_on_all(Group group, const nn::Module& model) {
  for (const auto& [name, value] : model.state_dict()) {
    if (Verdict verdict = same_on_all(group, value); !verdict) return verdict << " in " << name;
  }
  return testing::AssertionSuccess();
}

}  // namespace lockstep::test
