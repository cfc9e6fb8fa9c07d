#pragma once

// The arithmetic of the update's two passes, for both backends.

#include <cmath>
#include <limits>

#include <lockstep/kernels/calls/update.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/math/weight.h>

namespace lockstep::kernels {

/// A sum of squares that no finite input overflows. Any float's square fits a double; huge doubles are
/// summed apart, scaled down.
struct SumOfSquares {
  double ordinary;
  double huge;

  LOCKSTEP_HD void add(float x) { ordinary += double{x} * double{x}; }

  LOCKSTEP_HD void add(double x) {
    const bool is_huge = std::fabs(x) > 0x1p480;
    const double scaled = is_huge ? x * 0x1p-600 : x;
    huge += is_huge ? scaled * scaled : 0;
    ordinary += is_huge ? 0 : scaled * scaled;
  }

  LOCKSTEP_HD friend SumOfSquares operator+(SumOfSquares a, SumOfSquares b) {
    return {a.ordinary + b.ordinary, a.huge + b.huge};
  }

  LOCKSTEP_HD double root() const {
    return huge == 0 ? std::sqrt(ordinary) : 0x1p600 * std::sqrt(huge + ordinary * 0x1p-600 * 0x1p-600);
  }
};

/// What an incoming gradient is multiplied by.
template <class T>
LOCKSTEP_HD T accumulation_factor(const Accumulate& call) {
  return static_cast<T>(weight_or(call.weight, 1) / (call.scale != nullptr ? *call.scale : 1.0F));
}

/// The factor that makes a slot's buffer the true gradient; 0 if its total weight is 0.
LOCKSTEP_HD double true_gradient_factor(const Slot& slot) {
  const double total = slot.divisor != nullptr ? *slot.divisor : 1.0;
  return total == 0 ? 0 : 1 / total;
}

/// A chunk's entry in `chunk_norms`, from the norm of its buffer. Its sign bit is never set, not even for
/// NaN, so sharded ranks can combine their entries exactly, as the largest of the same bits read as integers.
LOCKSTEP_HD double true_norm(double norm, const Slot& slot) {
  const double result = weighted(norm, true_gradient_factor(slot));
  return std::isnan(result) ? std::numeric_limits<double>::quiet_NaN() : std::fabs(result);
}

struct Chunk {
  int64_t slot;
  int64_t begin;
  int64_t size;
};

/// The row of a table that piece `number` belongs to, given the number of each row's `first` piece.
template <class Row>
LOCKSTEP_HD int64_t find_owner(const Row* rows, int64_t size, int64_t Row::* first, int64_t number) {
  int64_t low = 0;
  for (int64_t high = size; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    if (rows[middle].*first <= number) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

LOCKSTEP_HD Chunk find_chunk(const SlotTable& table, int64_t chunk) {
  const int64_t slot = find_owner(table.slots, table.size, &Slot::first_chunk, chunk);
  const int64_t begin = (chunk - table.slots[slot].first_chunk - table.slots[slot].skipped_chunks) * kChunk;
  const int64_t rest = table.slots[slot].numel - begin;
  if (begin < 0 || rest <= 0) return {slot, 0, 0};
  return {slot, begin, rest < kChunk ? rest : kChunk};
}

template <class T>
LOCKSTEP_HD Coefficients<T> narrow(const Coefficients<double>& c) {
  return {c.active,   c.nesterov, T(c.grad_factor), T(c.decay),     T(c.shrink),          T(c.keep1),
          T(c.take1), T(c.keep2), T(c.take2),       T(c.step_size), T(c.root_correction), T(c.eps)};
}

/// A chunk with a smaller norm has no gradient whose square could overflow a second moment.
constexpr double kHarmlessNorm = 0x1p60;

/// Updates one element. Adam has two moments, SGD with momentum one, and plain SGD none.
///
/// A finite gradient can overflow Adam's second moment, and the weight would then never move again. If
/// `Guarded`, such a gradient counts as the largest one that fits. Adam's step hardly depends on a gradient's
/// size.
template <int Moments, bool Guarded = true, class T>
LOCKSTEP_HD void update_element(const Coefficients<T>& c, T grad, T& weight, T& first, T& second) {
  T g = grad * c.grad_factor + weighted(weight, c.decay);  // a weight may be a mask of -inf
  if constexpr (Moments == 2) {
    constexpr T kLargest = std::numeric_limits<T>::max();
    const T kept = c.keep2 * second;
    second = kept + c.take2 * g * g;
    if (Guarded && second > kLargest) {
      g = std::copysign(std::sqrt(std::fmax(kLargest - kept, T{0})) / std::sqrt(c.take2), g);
      second = kLargest;
    }
    first = c.keep1 * first + c.take1 * g;
    weight = c.shrink * weight - c.step_size * first / (std::sqrt(second) * c.root_correction + c.eps);
  } else if constexpr (Moments == 1) {
    first = c.keep1 * first + c.take1 * g;
    weight -= c.step_size * (c.nesterov ? g + c.keep1 * first : first);
  } else {
    weight -= c.step_size * g;
  }
}

}  // namespace lockstep::kernels
