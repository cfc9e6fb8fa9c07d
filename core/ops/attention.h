#pragma once

#include <lockstep/core/attention.h>

namespace lockstep::detail {

struct Attended {
  Tensor output;
  Tensor weights;  ///< [..., L, S], after dropout; only if asked for
};

/// `scaled_dot_product_attention`, with errors under the name `op`, which must be a string literal.
Attended attend(const char* op, const Tensor& query, const Tensor& key, const Tensor& value,
                const AttentionOptions& options, bool need_weights);

}  // namespace lockstep::detail
