#include "emulator/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace emulator {
namespace {

using enum AttentionSpec::Array;

double rounded_to(Element element, double value) {
  std::array<std::byte, sizeof(double)> stored{};
  store(element, stored.data(), value);
  return load(element, stored.data());
}

// One query of one head, with the keys that it sees.
struct Query {
  const AttentionSpec& spec;
  AttentionValues& values;
  int64_t index;  ///< over the batch, the heads and the queries

  int64_t visible_keys() const {
    using enum AttentionSpec::Mask;
    if (spec.mask == None) return spec.keys;
    const int64_t diagonal = spec.mask == CausalFromEnd ? spec.keys - spec.queries : 0;
    return std::min(index % spec.queries + diagonal + 1, spec.keys);
  }

  double* row(int array, int64_t key = 0) const {
    const int64_t kv_head = index / spec.queries / (spec.heads / spec.kv_heads);
    const int64_t at = AttentionSpec::is_per_key(array) ? kv_head * spec.keys + key : index;
    return values[array].data() + at * spec.sizes(array)[3];
  }

  double dot(int a, int b, int64_t key = 0) const {
    return std::inner_product(row(a), row(a) + spec.sizes(a)[3], row(b, key), 0.0);
  }

  void add(int to, double factor, int from, int64_t key) const {
    double* sums = row(to, key);
    const double* terms = row(from, key);
    for (int64_t i = 0, n = spec.sizes(to)[3]; i < n; ++i) sums[i] += factor * terms[i];
  }
};

void clear(const AttentionSpec& spec, AttentionValues& values, std::initializer_list<int> arrays) {
  for (const int array : arrays) values[array].assign(Layout{.sizes = spec.sizes(array)}.count(), 0);
}

}  // namespace

void attend(const AttentionSpec& spec, Element element, AttentionValues& values) {
  clear(spec, values, {kOut, kStatistics});
  for (int64_t i = 0; i < std::ssize(values[kStatistics]); ++i) {
    const Query query{spec, values, i};
    std::vector<double> scores(query.visible_keys());
    for (int64_t key = 0; key < std::ssize(scores); ++key) scores[key] = spec.scale * query.dot(kQ, kK, key);
    const double largest = *std::ranges::max_element(scores);
    double sum = 0;
    for (double& score : scores) sum += score = std::exp(score - largest);
    for (int64_t key = 0; key < std::ssize(scores); ++key)
      query.add(kOut, rounded_to(element, scores[key]) / sum, kV, key);
    values[kStatistics][i] = largest + std::log(sum);
  }
}

void attend_backward(const AttentionSpec& spec, Element element, AttentionValues& values) {
  clear(spec, values, {kDq, kDk, kDv});
  for (int64_t i = 0; i < std::ssize(values[kStatistics]); ++i) {
    const Query query{spec, values, i};
    const double mean_pull = query.dot(kDout, kOut);
    for (int64_t key = 0; key < query.visible_keys(); ++key) {
      const double weight = std::exp(spec.scale * query.dot(kQ, kK, key) - values[kStatistics][i]);
      const double dscore =
          rounded_to(element, spec.scale * weight * (query.dot(kDout, kV, key) - mean_pull));
      query.add(kDv, rounded_to(element, weight), kDout, key);
      query.add(kDq, dscore, kK, key);
      query.add(kDk, dscore, kQ, key);
    }
  }
}

}  // namespace emulator
