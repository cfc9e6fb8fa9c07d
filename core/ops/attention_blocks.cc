#include <algorithm>

#include <lockstep/core/autograd/sum.h>
#include <lockstep/core/creation.h>
#include <lockstep/core/ops/attention_blocks.h>
#include <lockstep/core/ops/attention_softmax.h>
#include <lockstep/core/ops/matmul.h>
#include <lockstep/core/tensor/map.h>

namespace lockstep::detail {
namespace {

// A block has as many heads as fit its limit, and at least one head of the keys. So scratch space grows at
// most linearly with the keys.
constexpr int64_t kBlockQueries = 256;

/// The limit follows the size of q and k, so that a small attention has a small scratch.
int64_t most_block_scores(const AttentionProblem& problem) {
  return std::clamp<int64_t>(problem.q.numel() + problem.k.numel(), 1 << 21, 1 << 24);
}

/// A block's keys are a multiple of this, which keeps the rows of its scores aligned.
constexpr int64_t kKeyMultiple = 8;

/// [batch * heads, rows, columns].
Tensor all_heads(const Tensor& x) { return x.flatten(0, 1); }

/// Some queries of some heads, with the keys that they see.
class QueryBlock {
 public:
  QueryBlock(const AttentionProblem& problem, const ScoreBlock& scores)
      : scores(scores),
        problem_(problem),
        group_(problem.q.size(1) / problem.k.size(1)),
        first_head_(scores.start[0] * problem.q.size(1) + scores.start[1]),
        heads_(scores.shape[0] * scores.shape[1]) {}

  /// Its part of `all_heads` of k, v or their gradients.
  Tensor keys_of(const Tensor& x) const {
    return x.slice(0, first_head_ / group_, (first_head_ + heads_) / group_).slice(1, 0, scores.shape[3]);
  }
  /// Its part of `all_heads` of q or the result. The heads that share their keys become more rows.
  Tensor queries_of(const Tensor& x) const { return part_of(x).reshape(matrices(x.size(2))); }

  /// Writes a * b to that part of a contiguous `x`.
  void write_queries(const Tensor& x, const Factor& a, const Factor& b) const {
    const bool is_view = group_ == 1 || scores.shape[2] == x.size(1);
    const Tensor out =
        is_view ? queries_of(x) : allocate(problem_.op, matrices(x.size(2)), x.dtype(), x.device());
    multiply_into(problem_.op, out, a, b);
    if (!is_view) copy_into(part_of(x), out.view(part_of(x).shape()));
  }

  /// a times the transpose of b, in the compute type.
  Tensor wide_scores(const Tensor& a, const Tensor& b) const {
    Tensor out =
        allocate(problem_.op, matrices(scores.shape[3]), kernels::compute_dtype(a.dtype()), a.device());
    multiply_into(problem_.op, out, {a}, {b, true});
    return out;
  }

  AttentionWeights weights(const Tensor& q, const Tensor& k) const {
    return attention_softmax(problem_, scores, wide_scores(q, k), q.dtype());
  }

  const ScoreBlock scores;

 private:
  Shape matrices(int64_t columns) const { return {heads_ / group_, group_ * scores.shape[2], columns}; }
  Tensor part_of(const Tensor& x) const {
    return x.slice(0, first_head_, first_head_ + heads_)
        .slice(1, scores.start[2], scores.start[2] + scores.shape[2]);
  }

  const AttentionProblem& problem_;
  int64_t group_;
  int64_t first_head_;
  int64_t heads_;
};

/// Then each block has all the queries and keys of its heads, and nothing has to be summed across blocks.
bool has_whole_heads(const AttentionProblem& problem) { return problem.q.size(2) <= kBlockQueries; }

template <class Body>
void for_each_block(const AttentionProblem& problem, const Body& body) {
  const Shape all = problem.scores_shape();
  const int64_t group = all[1] / problem.k.size(1);
  for (int64_t query = 0; query < all[2]; query += kBlockQueries) {
    const int64_t queries = std::min(kBlockQueries, all[2] - query);
    const int64_t seen =
        kernels::round_up(std::max<int64_t>(query + queries + problem.diagonal, 1), kKeyMultiple);
    const int64_t keys = problem.causal && !has_whole_heads(problem) ? std::min(seen, all[3]) : all[3];
    const int64_t fitting =
        std::max<int64_t>(most_block_scores(problem) / (group * queries * keys), 1) * group;
    const int64_t samples = std::max<int64_t>(fitting / all[1], 1);
    for (int64_t sample = 0; sample < all[0]; sample += samples) {
      for (int64_t head = 0; head < all[1]; head += fitting) {
        body(QueryBlock(problem, {{sample, head, query, 0},
                                  {std::min(samples, all[0] - sample), std::min(fitting, all[1] - head),
                                   queries, keys}}));
      }
    }
  }
}

/// Adds a block's share to the gradient of an addend, which is undefined before the first block.
void add_to_addend(const AttentionProblem& problem, const ScoreBlock& block, const Tensor& addend,
                   const Tensor& daddends, Tensor& total) {
  const Tensor share = sum_to(daddends.view(block.shape), block.of(addend).shape());
  if (block.shape == problem.scores_shape()) {
    total = share;
    return;
  }
  if (!total.defined()) total = zeros(addend.shape(), {.dtype = share.dtype(), .device = share.device()});
  map_into<formula::Add>(problem.op, block.of(total), {block.of(total), share}, share.dtype());
}

ModeGuard unrecorded_modes() {
  return ModeGuard({.grad = false, .internal = true, .tf32 = thread_modes.tf32});
}

}  // namespace

bool has_even_heads(const Tensor& x) {
  return x.size(0) == 1 || x.size(1) == 1 || x.strides()[0] == x.size(1) * x.strides()[1];
}

Tensor attend_in_blocks(const AttentionProblem& problem) {
  const auto modes = unrecorded_modes();
  const Tensor q = all_heads(problem.q);
  const Tensor k = all_heads(problem.k);
  const Tensor v = all_heads(problem.v);
  Tensor out = allocate(problem.op, problem.out_shape(), q.dtype(), q.device());
  for_each_block(problem, [&](const QueryBlock& block) {
    const Tensor weights = block.weights(block.queries_of(q), block.keys_of(k)).dropped;
    block.write_queries(all_heads(out), {weights}, {block.keys_of(v)});
  });
  return out;
}

AttentionGradients attention_gradients_in_blocks(const AttentionProblem& problem, const Tensor& g,
                                                 const AttentionNeeds& needs) {
  const auto modes = unrecorded_modes();
  const char* op = problem.op;
  const Tensor all_q = all_heads(problem.q);
  const Tensor all_k = all_heads(problem.k);
  const Tensor all_v = all_heads(problem.v);
  const Tensor all_dout = all_heads(g);
  const bool sums = !has_whole_heads(problem);
  const auto room_for = [&](const Tensor& x) {
    return sums ? zeros(x.shape(), {.dtype = kernels::compute_dtype(x.dtype()), .device = x.device()})
                : allocate(op, x.shape(), x.dtype(), x.device());
  };
  AttentionGradients gradients;
  if (needs.q) gradients.q = allocate(op, problem.q.shape(), g.dtype(), g.device());
  if (needs.k) gradients.k = room_for(problem.k);
  if (needs.v) gradients.v = room_for(problem.v);

  for_each_block(problem, [&](const QueryBlock& block) {
    const Tensor q = block.queries_of(all_q);
    const Tensor k = block.keys_of(all_k);
    const Tensor dout = block.queries_of(all_dout);
    const AttentionWeights forward = block.weights(q, k);
    if (needs.v)
      multiply_into(op, block.keys_of(all_heads(gradients.v)), {forward.dropped, true}, {dout},
                    {.accumulate = sums});
    const auto [dscores, daddends] =
        attention_softmax_gradient(problem, forward, block.wide_scores(dout, block.keys_of(all_v)),
                                   needs.addends[0] || needs.addends[1]);
    if (needs.q) block.write_queries(all_heads(gradients.q), {dscores}, {k});
    if (needs.k)
      multiply_into(op, block.keys_of(all_heads(gradients.k)), {dscores, true}, {q}, {.accumulate = sums});
    for (const int i : {0, 1}) {
      if (needs.addends[i])
        add_to_addend(problem, block.scores, problem.addends[i], daddends, gradients.addends[i]);
    }
  });
  return gradients;
}

}  // namespace lockstep::detail
