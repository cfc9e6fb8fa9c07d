#pragma once

#include <lockstep/nn/module.h>

namespace lockstep::nn {

struct EmbeddingOptions {
  /// A row that starts as zeros and receives no gradient.
  std::optional<int64_t> padding_idx = {};
};

class Embedding : public detail::HookedLayer {
 public:
  Embedding(int64_t num_embeddings, int64_t embedding_dim, const EmbeddingOptions& options = {});
  Tensor operator()(const Tensor& indices) const;

  Tensor& weight;  ///< [num_embeddings, embedding_dim]

 private:
  EmbeddingOptions options_;
};

}  // namespace lockstep::nn
