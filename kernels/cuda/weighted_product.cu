#include <lockstep/kernels/cuda/launch.cuh>
#include <lockstep/kernels/cuda/weighted_product.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/math/weight.h>

namespace lockstep::kernels::cuda {
namespace {

struct CopyIfWeightless {
  const double* weight;
  uint32_t* to;
  const uint32_t* from;  ///< null for zeros
  int64_t words;
  void* scalars = nullptr;  ///< optional: receives weight * alpha / scale, 0 and 1
  DType dtype = DType::F32;
  double alpha = 1;
  const float* scale = nullptr;
};

// The copy is for a micro-batch without items, which is rare, so it need not be fast.
LOCKSTEP_KERNEL __launch_bounds__(kBlock) copy_if_weightless_kernel(CopyIfWeightless call) {
  const double weight = weight_or(call.weight, 1);
  if (call.scalars != nullptr && thread_index() == 0) {
    store(call.scalars, call.dtype, 0, weight * call.alpha / (call.scale != nullptr ? *call.scale : 1.0F));
    store(call.scalars, call.dtype, 1, 0.0);
    store(call.scalars, call.dtype, 2, 1.0);
  }
  if (weight != 0) return;
  for (int64_t i = thread_index(); i < call.words; i += thread_count())
    call.to[i] = call.from != nullptr ? call.from[i] : 0;
}

int64_t words_of(const Gemm& call) { return call.m * call.n * element_size(call.out_dtype()) / 4; }

void copy_if_weightless(const CopyIfWeightless& call, const Stream& stream) {
  const int64_t threads = std::clamp<int64_t>(call.words, 1, int64_t{kBlock} * stream.multiprocessors());
  launch<copy_if_weightless_kernel>(grid_for(stream, threads), stream, call);
}

}  // namespace

WeightedProduct::WeightedProduct(const Gemm& call, const Stream& stream)
    : call_(call), stream_(stream), scalars_(stream.device(), 3 * sizeof(double)) {
  const int64_t words = call.accumulate && call.weight != nullptr ? words_of(call) : 0;
  if (words > 0) earlier_ = Buffer(stream.device(), words * sizeof(uint32_t));
  copy_if_weightless({call.weight, earlier_.data<uint32_t>(), static_cast<const uint32_t*>(call.out), words,
                      scalars_.data(), call.out_dtype(), call.alpha, call.scale},
                     stream);
}

void WeightedProduct::finish() const {
  if (call_.weight == nullptr) return;
  copy_if_weightless(
      {call_.weight, static_cast<uint32_t*>(call_.out), earlier_.data<uint32_t>(), words_of(call_)}, stream_);
}

}  // namespace lockstep::kernels::cuda
