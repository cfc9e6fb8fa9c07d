// A row is widened once, and stays in the L1 cache for all that is done to it.

#include <algorithm>
#include <vector>

#include <lockstep/kernels/calls/row_norm.h>
#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/cpu/sum.h>

namespace lockstep::kernels {
namespace cpu {
namespace {

constexpr int64_t kCostOfRowNorm = 3;

/// One thread's view of the rows of a norm's arrays, with room for three of them.
template <class T>
class NormRows {
 public:
  explicit NormRows(const Normalize& norm)
      : columns(norm.geometry.channels), weight(per_column(norm.weight, 1)), room_(3 * columns) {}

  std::vector<T> per_column(const void* given, T otherwise) const {
    const auto* values = static_cast<const T*>(given);
    return given != nullptr ? std::vector<T>(values, values + columns) : std::vector<T>(columns, otherwise);
  }

  T* room(int which) { return room_.data() + which * columns; }

  const T* read(int which_room, const void* data, DType dtype, int64_t row) {
    return view_tile(room(which_room), advance(data, dtype, row * columns), dtype, {.columns = columns});
  }

  /// Where to compute a row of `array`: in place if it has the compute type.
  T* destination(int which_room, const NormArray& array, int64_t row) {
    const bool is_direct = array.data != nullptr && array.dtype == kComputeDType<T>;
    return is_direct ? static_cast<T*>(array.data) + row * columns : room(which_room);
  }

  void write(const NormArray& array, int64_t row, const T* values) const {
    if (array.data == nullptr) return;
    void* to = advance(array.data, array.dtype, row * columns);
    if (to != values) store_tile(to, array.dtype, {.columns = columns}, values);
  }

  template <class Term>
  T mean(const Term& term) const {
    return static_cast<T>(sum_of(columns, term) / static_cast<double>(columns));
  }

  const int64_t columns;
  const std::vector<T> weight;

 private:
  std::vector<T> room_;
};

template <class T>
void write_sum_of_terms(const RowNorm& call, NormRows<T>& rows, int64_t row) {
  const NormArray sum{const_cast<void*>(call.norm.x), call.norm.dtype};
  const T* first = rows.read(0, call.terms[0].data, call.terms[0].dtype, row);
  const T* second = rows.read(1, call.terms[1].data, call.terms[1].dtype, row);
  T* x = rows.destination(2, sum, row);
  std::transform(first, first + rows.columns, second, x, std::plus<>());
  rows.write(sum, row, x);
}

template <class T>
void measure_norm_row(const Normalize& norm, const NormRows<T>& rows, int64_t row, const T* x) {
  const auto moments_times = [&](T shrink) {
    const auto mean_from = [&](T origin) {
      return norm.centred ? rows.mean([=](int64_t i) { return x[i] * shrink - origin; }) : 0;
    };
    const T estimate = mean_from(0);
    const auto squared = [=](int64_t i) { return (x[i] * shrink - estimate) * (x[i] * shrink - estimate); };
    return Moments<T>::around(estimate, mean_from(estimate), rows.mean(squared));
  };
  T shrink = 1;
  Moments<T> moments = moments_times(shrink);
  if (!std::isfinite(moments.variance)) moments = moments_times(shrink = Normalize::shrink_factor<T>());
  norm.write_statistics(row, moments.mean / shrink, moments.variance, shrink);
}

template <class T>
void row_norm(const RowNorm& call) {
  const Normalize& norm = call.norm;
  const int64_t columns = norm.geometry.channels;
  parallel_for(norm.geometry.batch, kCostOfRowNorm * columns, [&](int64_t begin, int64_t end) {
    NormRows<T> rows(norm);
    const std::vector<T> biases = rows.per_column(norm.bias, 0);
    const T* weight = rows.weight.data();
    const T* bias = biases.data();
    for (int64_t row = begin; row < end; ++row) {
      if (call.terms[0].data != nullptr) write_sum_of_terms(call, rows, row);
      const T* x = rows.read(0, norm.x, norm.dtype, row);
      measure_norm_row(norm, rows, row, x);
      const T mean = static_cast<const T*>(norm.mean)[row];
      const T scale = static_cast<const T*>(norm.inverse_std)[row];
      T* y = rows.destination(1, {norm.y, norm.dtype}, row);
#pragma omp simd
      for (int64_t i = 0; i < columns; ++i) y[i] = (x[i] - mean) * scale * weight[i] + bias[i];
      rows.write({norm.y, norm.dtype}, row, y);
      rows.write(call.narrow_y, row, y);
    }
  });
}

/// Adds to `sums`, which if given has the weight's gradient and then the bias's.
template <class T>
void differentiate_row(const RowNormGrad& call, NormRows<T>& rows, int64_t row, double* sums) {
  const Normalize& norm = call.forward;
  const int64_t columns = rows.columns;
  const T* x = rows.read(0, norm.x, norm.dtype, row);
  const T* dy = rows.read(1, call.dy.data, call.dy.dtype, row);
  const T* weight = rows.weight.data();
  const T scale = static_cast<const T*>(norm.inverse_std)[row];
  const auto z = [=, mean = static_cast<const T*>(norm.mean)[row]](int64_t i) {
    return (x[i] - mean) * scale;
  };
  if (sums != nullptr) {
#pragma omp simd
    for (int64_t i = 0; i < columns; ++i) {
      sums[i] += dy[i] * z(i);
      sums[columns + i] += dy[i];
    }
  }
  if (call.dx == nullptr) return;
  const T shift = norm.centred ? rows.mean([=](int64_t i) { return dy[i] * weight[i]; }) : 0;
  const T tilt = rows.mean([=](int64_t i) { return dy[i] * weight[i] * z(i); });
  T* dx = rows.destination(2, {call.dx, norm.dtype}, row);
#pragma omp simd
  for (int64_t i = 0; i < columns; ++i) dx[i] = scale * (dy[i] * weight[i] - shift - z(i) * tilt);
  if (call.waiting != nullptr)
    std::transform(dx, dx + columns, rows.read(0, call.waiting, norm.dtype, row), dx, std::plus<>());
  rows.write({call.dx, norm.dtype}, row, dx);
  rows.write(call.narrow_dx, row, dx);
}

template <class T>
void row_norm_grad(const RowNormGrad& call) {
  const int64_t count = call.forward.geometry.batch;
  const int64_t columns = call.forward.geometry.channels;
  // Each part of the rows has sums of its own.
  const int64_t parts = std::clamp<int64_t>(count * columns * kCostOfRowNorm / kGrain, 1, get_num_threads());
  std::vector<double> sums(call.dweight != nullptr ? parts * 2 * columns : 0);
  parallel_for(parts, kGrain, [&](int64_t begin, int64_t end) {
    NormRows<T> rows(call.forward);
    for (int64_t part = begin; part < end; ++part) {
      for (int64_t row = count * part / parts; row < count * (part + 1) / parts; ++row)
        differentiate_row(call, rows, row, sums.empty() ? nullptr : &sums[part * 2 * columns]);
    }
  });
  if (sums.empty()) return;
  for (int64_t part = 1; part < parts; ++part) {
    for (int64_t i = 0; i < 2 * columns; ++i) sums[i] += sums[part * 2 * columns + i];
  }
  std::copy_n(sums.data(), columns, static_cast<T*>(call.dweight));
  std::copy_n(sums.data() + columns, columns, static_cast<T*>(call.dbias));
}

}  // namespace
}  // namespace cpu

void RowNorm::on_cpu() const {
  cpu::visit_real(norm.dtype, [&]<class T>(T) { cpu::row_norm<T>(*this); });
}

void RowNormGrad::on_cpu() const {
  cpu::visit_real(forward.dtype, [&]<class T>(T) { cpu::row_norm_grad<T>(*this); });
}

}  // namespace lockstep::kernels
