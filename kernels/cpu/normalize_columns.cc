// With channels last, x is a matrix with a row for each pixel, and loops run along the rows. Sums are in
// double, which holds a float's square and so needs only one pass for the variance.

#include <algorithm>
#include <cfloat>
#include <vector>

#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/normalize_columns.h>
#include <lockstep/kernels/cpu/parallel.h>

namespace lockstep::kernels::cpu {
namespace {

/// Rows of one matrix, whose arrays pass through the cache as floats, a tile at a time.
class Tiles {
 public:
  Tiles(const Normalize& call, int64_t begin, int64_t end)
      : dtype_(call.dtype),
        step_(std::max<int64_t>(kTile / call.geometry.channels, 1) * call.geometry.channels),
        next_(begin * call.geometry.channels),
        end_(end * call.geometry.channels),
        scratch_(runtime(), kSlots * step_ * sizeof(float)) {}

  bool next() {
    at_ = next_;
    next_ = std::min(at_ + step_, end_);
    return at_ < end_;
  }
  int64_t size() const { return next_ - at_; }

  /// Each array of a tile needs a slot of its own.
  const float* read(int slot, const void* array) const {
    return view_tile(scratch(slot), advance(array, dtype_, at_), dtype_, {.columns = size()});
  }
  /// Where to compute a result, before `commit`.
  float* target(void* array) const {
    return dtype_ == DType::F32 ? static_cast<float*>(array) + at_ : scratch(kSlots - 1);
  }
  void commit(void* array) const {
    if (dtype_ != DType::F32)
      store_tile(advance(array, dtype_, at_), dtype_, {.columns = size()}, target(array));
  }

 private:
  static constexpr int64_t kTile = 1024;
  static constexpr int kSlots = 5;

  float* scratch(int slot) const { return scratch_.data<float>() + slot * step_; }

  DType dtype_;
  int64_t step_;
  int64_t at_ = 0;
  int64_t next_;
  int64_t end_;
  Buffer scratch_;
};

/// Group norm has a matrix for each sample. Their parts depend on the sizes alone, and so do the sums' bits.
class Matrices {
 public:
  explicit Matrices(const Normalize& call)
      : call_(call),
        count_(call.geometry.per_channel() ? 1 : call.geometry.batch),
        rows_(call.geometry.batch * call.geometry.spatial / count_),
        parts_(std::clamp(rows_ * call.geometry.channels / kGrain, int64_t{1},
                          std::min(rows_, ceil_div(kEnoughJobs, count_)))) {}

  int64_t count() const { return count_; }

  /// Calls `body(job, matrix, tiles)`.
  template <class Body>
  void for_each_part(const Body& body) const {
    parallel_for(count_ * parts_, rows_ / parts_ * call_.geometry.channels, [&](int64_t begin, int64_t end) {
      for (int64_t job = begin; job < end; ++job) {
        const int64_t matrix = job / parts_;
        const auto row = [&](int64_t part) { return matrix * rows_ + rows_ * part / parts_; };
        Tiles tiles(call_, row(job % parts_), row(job % parts_ + 1));
        body(job, matrix, tiles);
      }
    });
  }

  /// Two sums for each column, as [matrices, 2, channels], to which `add(matrix, tiles, first, second)` adds.
  template <class Add>
  std::vector<double> column_sums(const Add& add) const {
    const int64_t channels = call_.geometry.channels;
    std::vector<double> partial(count_ * parts_ * 2 * channels);
    for_each_part([&](int64_t job, int64_t matrix, Tiles& tiles) {
      add(matrix, tiles, &partial[2 * job * channels], &partial[(2 * job + 1) * channels]);
    });
    if (parts_ == 1) return partial;
    std::vector<double> sums(count_ * 2 * channels);
    for (int64_t job = 0; job < count_ * parts_; ++job) {
      double* to = &sums[job / parts_ * 2 * channels];
      std::transform(to, to + 2 * channels, &partial[job * 2 * channels], to, std::plus<>());
    }
    return sums;
  }

 private:
  static constexpr int64_t kEnoughJobs = 64;

  const Normalize& call_;
  int64_t count_;
  int64_t rows_;
  int64_t parts_;
};

/// One value for each column of a matrix, from one for each set.
template <class T>
std::vector<float> by_column(const NormGeometry& g, int64_t matrix, const T* per_set) {
  std::vector<float> values(g.channels);
  const int64_t width = g.per_channel() ? 1 : g.runs();
  per_set += g.set_of(matrix, 0);
  for (int64_t c = 0; c < g.channels; c += width)
    std::fill_n(&values[c], width, static_cast<float>(*per_set++));
  return values;
}

/// z = (x - mean) * inverse_std, and y = z * weight + bias, for the columns of a matrix.
struct Factors {
  std::vector<float> mean, inverse_std, weight, bias;

  Factors(const Normalize& call, int64_t matrix)
      : mean(by_column(call.geometry, matrix, static_cast<const float*>(call.mean))),
        inverse_std(by_column(call.geometry, matrix, static_cast<const float*>(call.inverse_std))),
        weight(mean.size(), 1),
        bias(mean.size(), 0) {
    if (call.weight != nullptr)
      std::copy_n(static_cast<const float*>(call.weight), weight.size(), weight.data());
    if (call.bias != nullptr) std::copy_n(static_cast<const float*>(call.bias), bias.size(), bias.data());
  }

  auto standardizer() const {
    return [m = mean.data(), s = inverse_std.data()](float x, int64_t c) { return (x - m[c]) * s[c]; };
  }
  auto affine() const {
    return [w = weight.data(), b = bias.data()](float z, int64_t c) { return z * w[c] + b[c]; };
  }
};

/// Calls `body(index, channel)` for a tile's elements.
template <class Body>
[[gnu::always_inline]] inline void for_each_element(int64_t size, int64_t channels, Body body) {
  for (int64_t row = 0; row < size; row += channels) {
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) body(row + c, c);
  }
}

/// The sums of each set's columns, each times its `weight` if there is one: first all of one kind, then the
/// other.
std::vector<double> set_sums(const NormGeometry& g, const std::vector<double>& columns, const void* weight) {
  std::vector<double> sums(2 * g.sets());
  const int64_t width = g.per_channel() ? 1 : g.runs();
  for (int64_t set = 0; set < g.sets(); ++set) {
    const int64_t first = set * width % g.channels;
    const double* matrix = &columns[set * width / g.channels * 2 * g.channels];
    for (int64_t c = first; c < first + width; ++c) {
      const double factor = weight != nullptr ? static_cast<const float*>(weight)[c] : 1;
      sums[set] += matrix[c] * factor;
      sums[g.sets() + set] += matrix[g.channels + c] * factor;
    }
  }
  return sums;
}

void measure_columns(const Normalize& call, const Matrices& matrices) {
  const NormGeometry& g = call.geometry;
  // Distances are from each set's first element, so that a large mean does not cancel the variance's digits.
  std::vector<float> origins(g.sets());
  for (int64_t set = 0; set < g.sets(); ++set) {
    const int64_t at = g.per_channel() ? set : set / g.groups * g.spatial * g.channels + g.channel(set, 0);
    origins[set] = load<float>(call.x, call.dtype, at);
  }
  const std::vector<double> columns =
      matrices.column_sums([&](int64_t matrix, Tiles& tiles, double* sum, double* squares) {
        const std::vector<float> of_columns = by_column(g, matrix, origins.data());
        const float* origin = of_columns.data();
        while (tiles.next()) {
          for_each_element(tiles.size(), g.channels, [=, x = tiles.read(0, call.x)](int64_t i, int64_t c) {
            const double distance = static_cast<double>(x[i]) - origin[c];
            sum[c] += distance;
            squares[c] += distance * distance;
          });
        }
      });
  const std::vector<double> sums = set_sums(g, columns, nullptr);
  const auto count = static_cast<double>(g.set_size());
  for (int64_t set = 0; set < g.sets(); ++set) {
    const auto [mean, variance] =
        Moments<double>::around(origins[set], sums[set] / count, sums[g.sets() + set] / count);
    const float shrink = variance > FLT_MAX ? Normalize::shrink_factor<float>() : 1;
    call.write_statistics(set, static_cast<float>(mean), static_cast<float>(variance * shrink * shrink),
                          shrink);
  }
}

/// The sums of g and of g * z, where g is the gradient behind the ReLU. It also writes `dresidual`.
std::vector<double> gradient_sums(const NormalizeGrad& call, const Matrices& matrices) {
  const Normalize& forward = call.forward;
  const int64_t channels = forward.geometry.channels;
  return matrices.column_sums([&](int64_t matrix, Tiles& tiles, double* sum_g, double* sum_gz) {
    const Factors factors(forward, matrix);
    const auto standard = factors.standardizer();
    const auto affine = factors.affine();
    const bool gates = forward.relu && call.dresidual == nullptr;
    while (tiles.next()) {
      const float* dy = tiles.read(0, call.dy);
      if (call.dresidual != nullptr) {
        const float* y = tiles.read(1, forward.y);
        const float* addend = call.addend != nullptr ? tiles.read(2, call.addend) : dy;
        const bool adds = call.addend != nullptr;
        float* g = tiles.target(call.dresidual);
        for_each_element(tiles.size(), tiles.size(), [=](int64_t i, int64_t) {
          const float alone = dy[i];
          const float both = alone + addend[i];
          g[i] = y[i] <= 0 ? 0 : adds ? both : alone;
        });
        tiles.commit(call.dresidual);
        dy = g;
      }
      for_each_element(tiles.size(), channels, [=, x = tiles.read(3, forward.x)](int64_t i, int64_t c) {
        const float z = standard(x[i], c);
        const float given = dy[i];
        const float g = gates & (affine(z, c) <= 0) ? 0 : given;
        sum_g[c] += g;
        sum_gz[c] += g * z;
      });
    }
  });
}

}  // namespace

void normalize_columns(const Normalize& call) {
  const Matrices matrices(call);
  if (!call.given_statistics) measure_columns(call, matrices);
  matrices.for_each_part([&](int64_t /*job*/, int64_t matrix, Tiles& tiles) {
    const Factors factors(call, matrix);
    const auto standard = factors.standardizer();
    const auto affine = factors.affine();
    const bool relu = call.relu;
    const bool adds = call.residual != nullptr;
    while (tiles.next()) {
      const float* x = tiles.read(0, call.x);
      const float* residual = adds ? tiles.read(1, call.residual) : x;
      for_each_element(tiles.size(), call.geometry.channels,
                       [=, y = tiles.target(call.y)](int64_t i, int64_t c) {
                         const float added = residual[i];
                         const float value = affine(standard(x[i], c), c) + (adds ? added : 0);
                         y[i] = relu & (value <= 0) ? 0 : value;
                       });
      tiles.commit(call.y);
    }
  });
}

void normalize_columns_grad(const NormalizeGrad& call) {
  const Normalize& forward = call.forward;
  const NormGeometry& g = forward.geometry;
  const Matrices matrices(forward);
  const std::vector<double> columns = gradient_sums(call, matrices);
  for (int64_t c = 0; call.dweight != nullptr && c < 2 * g.channels; ++c) {
    double sum = 0;
    for (int64_t matrix = 0; matrix < matrices.count(); ++matrix) sum += columns[matrix * 2 * g.channels + c];
    static_cast<float*>(c < g.channels ? call.dbias : call.dweight)[c % g.channels] = static_cast<float>(sum);
  }
  if (call.dx == nullptr) return;

  std::vector<double> means = set_sums(g, columns, forward.weight);
  for (double& mean : means) mean /= static_cast<double>(g.set_size());
  matrices.for_each_part([&](int64_t /*job*/, int64_t matrix, Tiles& tiles) {
    const Factors factors(forward, matrix);
    const std::vector<float> shifts = by_column(g, matrix, means.data());
    const std::vector<float> tilts = by_column(g, matrix, means.data() + g.sets());
    const auto slope = [weight = factors.weight.data(), scale = factors.inverse_std.data(),
                        shift = shifts.data(), tilt = tilts.data()](float dy, float z, int64_t c) {
      return (dy * weight[c] - shift[c] - z * tilt[c]) * scale[c];
    };
    const auto standard = factors.standardizer();
    const auto affine = factors.affine();
    const bool gates = forward.relu && call.dresidual == nullptr;
    while (tiles.next()) {
      const float* x = tiles.read(0, forward.x);
      const float* dy = tiles.read(1, call.dresidual != nullptr ? call.dresidual : call.dy);
      for_each_element(tiles.size(), g.channels, [=, dx = tiles.target(call.dx)](int64_t i, int64_t c) {
        const float z = standard(x[i], c);
        const float given = dy[i];
        dx[i] = slope(gates & (affine(z, c) <= 0) ? 0 : given, z, c);
      });
      tiles.commit(call.dx);
    }
  });
}

}  // namespace lockstep::kernels::cpu
