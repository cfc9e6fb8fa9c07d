// Data sets whose samples say where they came from.
#pragma once

#include <numeric>

#include "support/support.h"

namespace lockstep::test {

using Indices = std::vector<int64_t>;

/// Sample i is {i, [10 i, 10 i + 1]}, as i64 and f32.
inline data::TensorDataset numbered(int64_t size) {
  return data::TensorDataset({arange(size), (arange(size).unsqueeze(1) * 10 + arange(2)).to(F32)});
}

class Computed : public data::Dataset {
 public:
  Computed(int64_t size, std::function<data::Sample(int64_t)> get) : size_(size), get_(std::move(get)) {}

  int64_t size() const override { return size_; }
  data::Sample get(int64_t index) const override { return get_(index); }

 private:
  int64_t size_;
  std::function<data::Sample(int64_t)> get_;
};

inline data::Sample just_index(int64_t index) { return {tensor(index)}; }

inline Indices range(int64_t begin, int64_t end) {
  Indices indices(end - begin);
  std::iota(indices.begin(), indices.end(), begin);
  return indices;
}

/// The first tensor of each batch of one loop, joined.
inline Indices one_loop(data::DataLoader& loader) {
  Indices seen;
  for (const data::Batch& batch : loader) {
    EXPECT_EQ(batch[0].to_vector<int64_t>(), batch.indices);
    seen.insert(seen.end(), batch.indices.begin(), batch.indices.end());
  }
  return seen;
}

}  // namespace lockstep::test
