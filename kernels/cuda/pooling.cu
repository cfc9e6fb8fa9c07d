// With channels last, a thread pools a pack of channels. With channels first, a window's pixels are scattered
// over rows of any length, so a block passes a stretch of each array through shared memory, in packs.

#include <lockstep/kernels/calls/pooling.h>
#include <lockstep/kernels/cuda/launch.cuh>
#include <lockstep/kernels/cuda/pack.cuh>

namespace lockstep::kernels {
namespace cuda {
namespace {

using Kind = Pool::Kind;

constexpr int kLanes = 8;  // so that a pack of chosen taps is 8 bytes
constexpr int kMostRead = 6144;
constexpr int kMostWritten = 2048;

/// The sizes of a plane of the array that is read, and of the one that is written.
struct Planes {
  int64_t in_width, in_pixels, out_width, out_pixels;

  LOCKSTEP_HD explicit Planes(const Pool& call) {
    const bool transposed = Pool::is_transposed(call.kind);
    in_width = transposed ? call.columns.output : call.columns.input;
    in_pixels = in_width * (transposed ? call.rows.output : call.rows.input);
    out_width = transposed ? call.columns.input : call.columns.output;
    out_pixels = out_width * (transposed ? call.rows.input : call.rows.output);
  }
};

template <class T, int N>
struct Pooled {
  Pack<T, N> value;
  Pack<T, N> other;
};

/// One pixel of the result. `read` and `read_chosen` take the number of a pixel or a window in its plane.
template <class T, int N, class Read, class ReadChosen>
LOCKSTEP_KERNEL_CODE Pooled<T, N> pool_pixel(const Pool& call, const Planes& planes, int64_t pixel,
                                             const Read& read, const ReadChosen& read_chosen) {
  const Kind kind = call.kind;
  const bool transposed = Pool::is_transposed(kind);
  const auto count = static_cast<T>(call.taps());
  const int64_t row = pixel / planes.out_width;
  const int64_t column = pixel - row * planes.out_width;
  Pooled<T, N> pooled;
  Pack<T, N> chosen = kind == Kind::Select ? read_chosen(pixel) : Pack<T, N>{};
  LOCKSTEP_UNROLL
  for (int k = 0; k < N; ++k) Pool::start(kind, pooled.value[k], pooled.other[k]);
  for (int64_t r = 0; r < call.rows.size; ++r) {
    const int64_t h = transposed ? call.rows.reader(row, r) : call.rows.source(row, r);
    for (int64_t s = 0; h >= 0 && s < call.columns.size; ++s) {
      const int64_t w = transposed ? call.columns.reader(column, s) : call.columns.source(column, s);
      if (w < 0) continue;
      const Pack<T, N> term = read(h * planes.in_width + w);
      if (kind == Kind::Spread) chosen = read_chosen(h * planes.in_width + w);
      const auto tap = static_cast<T>(r * call.columns.size + s);
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k)
        Pool::take(kind, pooled.value[k], pooled.other[k], term[k], tap, chosen[k], 1 / count);
    }
  }
  LOCKSTEP_UNROLL
  for (int k = 0; k < N; ++k) pooled.value[k] = Pool::result(kind, pooled.value[k], pooled.other[k], count);
  return pooled;
}

template <int N>
LOCKSTEP_KERNEL_CODE Pack<float, N> load_chosen(const Pool& call, int64_t offset) {
  const auto taps =
      *reinterpret_cast<const Pack<uint8_t, N>*>(static_cast<const uint8_t*>(call.chosen) + offset);
  Pack<float, N> pack;
  LOCKSTEP_UNROLL
  for (int k = 0; k < N; ++k) pack[k] = taps[k];
  return pack;
}

template <int N>
LOCKSTEP_KERNEL_CODE void store_pooled(const Pool& call, int64_t offset, const Pooled<float, N>& pooled) {
  store_narrow(call.out, call.dtype, offset, pooled.value);
  if (call.kind == Kind::Max) store_pack<uint8_t>(call.chosen, offset, pooled.other);
}

LOCKSTEP_KERNEL __launch_bounds__(kBlock) pool_channels_kernel(Pool call) {
  const Planes planes(call);
  const int64_t numel = call.batch * planes.out_pixels * call.channels;
  for (int64_t at = thread_index() * kLanes; at < numel; at += thread_count() * kLanes) {
    const int64_t pixel = at / call.channels;
    const int64_t channel = at - pixel * call.channels;
    const int64_t sample = pixel / planes.out_pixels;
    const auto offset = [&](int64_t in) {
      return (sample * planes.in_pixels + in) * call.channels + channel;
    };
    const auto read = [&](int64_t in) { return load_narrow<kLanes>(call.in, call.dtype, offset(in)); };
    const auto read_chosen = [&](int64_t in) {
      return load_chosen<kLanes>(call, call.kind == Kind::Select ? at : offset(in));
    };
    store_pooled(
        call, at,
        pool_pixel<float, kLanes>(call, planes, pixel - sample * planes.out_pixels, read, read_chosen));
  }
}

/// Where the rows start that element `at` of the result needs, or with `end` where they end.
LOCKSTEP_KERNEL_CODE int64_t bound_of_reads(const Pool& call, const Planes& planes, int64_t at, bool end) {
  const SlidingWindow& rows = call.rows;
  const int64_t plane = at / planes.out_pixels;
  const int64_t row = (at - plane * planes.out_pixels) / planes.out_width;
  const int64_t reach = (rows.size - 1) * rows.dilation;
  const int64_t bound = Pool::is_transposed(call.kind)
                            ? (row + rows.padding - (end ? 0 : reach)) / rows.stride
                            : row * rows.stride - rows.padding + (end ? reach : 0);
  const int64_t pixel = (bound + (end ? 1 : 0)) * planes.in_width;
  return plane * planes.in_pixels + (pixel < 0 ? 0 : pixel < planes.in_pixels ? pixel : planes.in_pixels);
}

// A block writes `stretch` elements at a time, which must need at most `kMostRead`.
LOCKSTEP_KERNEL __launch_bounds__(kBlock) pool_planes_kernel(Pool call, int64_t stretch) {
  __shared__ float terms[kMostRead];
  __shared__ uint8_t term_taps[kMostRead];
  __shared__ float values[kMostWritten];
  __shared__ uint8_t value_taps[kMostWritten];
  const Planes planes(call);
  const int64_t numel = call.channels * planes.out_pixels;
  for (int64_t first = blockIdx.x * stretch; first < numel; first += gridDim.x * stretch) {
    const int64_t count = numel - first < stretch ? numel - first : stretch;
    const int64_t begin = bound_of_reads(call, planes, first, false) / kLanes * kLanes;
    const int64_t end = bound_of_reads(call, planes, first + count - 1, true);
    for_each_pack<kLanes>(threadIdx.x, blockDim.x, end - begin, true, [&]<int N>(Width<N>, int64_t i) {
      const auto pack = load_narrow<N>(call.in, call.dtype, begin + i);
      const auto taps = call.kind == Kind::Spread ? load_chosen<N>(call, begin + i) : Pack<float, N>{};
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k) {
        terms[i + k] = pack[k];
        term_taps[i + k] = static_cast<uint8_t>(taps[k]);
      }
    });
    __syncthreads();
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) {
      const int64_t plane = (first + i) / planes.out_pixels;
      const int64_t start = plane * planes.in_pixels - begin;
      const auto pooled = pool_pixel<float, 1>(
          call, planes, first + i - plane * planes.out_pixels,
          [&](int64_t in) { return Pack<float, 1>{terms[start + in]}; },
          [&](int64_t in) { return Pack<float, 1>{static_cast<float>(term_taps[start + in])}; });
      values[i] = pooled.value[0];
      value_taps[i] = call.kind == Kind::Max ? convert<uint8_t>(pooled.other[0]) : 0;
    }
    __syncthreads();
    for_each_pack<kLanes>(threadIdx.x, blockDim.x, count, true, [&]<int N>(Width<N>, int64_t i) {
      Pooled<float, N> pooled;
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k) {
        pooled.value[k] = values[i + k];
        pooled.other[k] = value_taps[i + k];
      }
      store_pooled(call, first + i, pooled);
    });
  }
}

/// The longest stretch whose reads are sure to fit, in whole packs. It is 0 or less for huge rows or windows.
int64_t stretch_for(const Pool& call) {
  const Planes planes(call);
  const SlidingWindow& rows = call.rows;
  const bool transposed = Pool::is_transposed(call.kind);
  const int64_t in_rows = planes.in_pixels / planes.in_width;
  const int64_t out_rows = planes.out_pixels / planes.out_width;
  // Each row that is written moves the reads on by at most this many rows, on average over whole planes too.
  const double pace =
      std::max(transposed ? 1.0 / static_cast<double>(rows.stride) : static_cast<double>(rows.stride),
               static_cast<double>(in_rows) / static_cast<double>(out_rows));
  // Beyond that come a window's height, and the rows at a plane's two ends, which the pace does not cover.
  const int64_t margin = 2 * ((rows.size - 1) * rows.dilation + rows.stride + 1);
  const int64_t room = (kMostRead - kLanes) / planes.in_width - margin;
  const int64_t written = (static_cast<int64_t>(static_cast<double>(room) / pace) - 1) * planes.out_width;
  return std::min<int64_t>(written, kMostWritten) / kLanes * kLanes;
}

template <class T>
LOCKSTEP_KERNEL __launch_bounds__(kBlock, 1) pool_elements_kernel(Pool call) {
  const Planes planes(call);
  const int64_t step = call.channels_last ? call.channels : 1;
  for (int64_t at = thread_index(); at < call.batch * call.channels * planes.out_pixels;
       at += thread_count()) {
    const int64_t start = at / step / planes.out_pixels * planes.in_pixels * step + at % step;
    const auto read = [&](int64_t in) { return Pack<T, 1>{load<T>(call.in, call.dtype, start + in * step)}; };
    const auto read_chosen = [&](int64_t in) {
      return Pack<T, 1>{
          load<T>(call.chosen, call.chosen_dtype(), call.kind == Kind::Select ? at : start + in * step)};
    };
    const auto pooled = pool_pixel<T, 1>(call, planes, at / step % planes.out_pixels, read, read_chosen);
    store(call.out, call.dtype, at, pooled.value[0]);
    if (call.kind == Kind::Max) store(call.chosen, call.chosen_dtype(), at, pooled.other[0]);
  }
}

void pool(const Pool& call, const Stream& stream) {
  const int64_t numel = call.batch * call.channels * Planes(call).out_pixels;
  if (call.needs_doubles())
    return launch<pool_elements_kernel<double>>(grid_for(stream, numel), stream, call);
  const bool packs =
      aligned(call.in, call.out, call.chosen) && (call.chosen == nullptr || call.chosen_dtype() == DType::U8);
  if (packs && call.channels_last && call.channels % kLanes == 0)
    return launch<pool_channels_kernel>(grid_for(stream, numel / kLanes), stream, call);
  if (const int64_t stretch = stretch_for(call);
      packs && !call.channels_last && call.kind != Kind::Select && stretch > 0) {
    const Grid grid{std::min<int64_t>(ceil_div(numel, stretch), 16 * stream.multiprocessors()),
                    static_cast<int>(std::min<int64_t>(numel, kBlock))};
    return launch<pool_planes_kernel>(grid, stream, call, stretch);
  }
  launch<pool_elements_kernel<float>>(grid_for(stream, numel), stream, call);
}

}  // namespace
}  // namespace cuda

void Pool::on_cuda(cuda::Stream& stream) const { cuda::pool(*this, stream); }

}  // namespace lockstep::kernels
