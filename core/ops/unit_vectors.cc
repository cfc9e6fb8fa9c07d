#include <lockstep/core/elementwise.h>
#include <lockstep/core/normalization.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/tensor/checks.h>

namespace lockstep {

using namespace detail;

namespace {

/// In the compute type, which holds an eps that f16 would not.
Tensor unit_vectors(const char* op, const Tensor& x, double p, int dim, double eps) {
  if (!(eps >= 0) || !(p > 0)) fail(op, ": p must be positive and eps not negative, got ", p, " and ", eps);
  const Tensor wide = widened(op, x);
  return wide / clamp(wide.norm(p, wrap_dim(op, dim, x.shape()), true), eps, {});
}

}  // namespace

Tensor normalize(const Tensor& x, const NormalizeOptions& options) {
  return unit_vectors("normalize", x, options.p, options.dim, options.eps).to(autocast_wide(x.dtype()));
}

Tensor cosine_similarity(const Tensor& a, const Tensor& b, const CosineSimilarityOptions& options) {
  const char* op = "cosine_similarity";
  check_same_device(op, a, b);
  const std::optional<Shape> shape = try_broadcast(a.shape(), b.shape());
  if (!shape) fail(op, ": cannot broadcast ", a.shape(), " with ", b.shape());
  const int dim = wrap_dim(op, options.dim, *shape);
  // Only `dim` has to be expanded before the norm.
  const auto unit = [&](const Tensor& x) {
    Shape own = *shape;
    for (int d = 0, added = own.size() - x.dim(); d < own.size(); ++d)
      own[d] = d == dim ? own[d] : d < added ? 1 : x.size(d - added);
    return unit_vectors(op, x.expand(own), 2, dim, options.eps);
  };
  return (unit(a) * unit(b)).sum(dim).to(autocast_wide(promote(a.dtype(), b.dtype())));
}

}  // namespace lockstep
