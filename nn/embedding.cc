#include <lockstep/core/creation.h>
#include <lockstep/core/indexing.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/nn/embedding.h>
#include <lockstep/nn/init.h>

namespace lockstep::nn {

Embedding::Embedding(int64_t num_embeddings, int64_t embedding_dim, const EmbeddingOptions& options)
    : weight(parameter("weight", init::normal_(empty({num_embeddings, embedding_dim})))), options_(options) {
  if (!options.padding_idx) return;
  const int64_t row = *options.padding_idx;
  if (row < -num_embeddings || row >= num_embeddings)
    detail::fail("Embedding: padding_idx ", row, " is out of range for ", num_embeddings, " rows");
  weight.detach()[row].zero_();
}

Tensor Embedding::operator()(const Tensor& indices) const {
  return hooked(indices, embedding(indices, weight, options_.padding_idx));
}

}  // namespace lockstep::nn
