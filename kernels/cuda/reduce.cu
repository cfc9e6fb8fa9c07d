#include <lockstep/kernels/calls/reduce.h>
#include <lockstep/kernels/cuda/column_sums.cuh>
#include <lockstep/kernels/cuda/pack.cuh>
#include <lockstep/kernels/cuda/reduce_lines.cuh>

namespace lockstep::kernels {
namespace cuda {
namespace {

template <class State>
struct Elements {
  Reduce call;

  LOCKSTEP_KERNEL_CODE State operator()(int64_t outer, int64_t position, int64_t inner) const {
    const int64_t offset = (outer * call.length + position) * call.inner + inner;
    return State::of(call.op, load<typename State::Value>(call.in, call.in_dtype, offset), position);
  }
};

// The states of whole packs, for rows that are made of them.
template <class State, class T>
struct Packs {
  Reduce call;

  LOCKSTEP_KERNEL_CODE State operator()(int64_t outer, int64_t position, int64_t /*inner*/) const {
    const int64_t first = position * kPackWidth<T>;
    const auto pack = load_pack<T, kPackWidth<T>>(call.in, outer * call.length + first);
    State state = State::of(call.op, pack[0], first);
    LOCKSTEP_UNROLL
    for (int k = 1; k < kPackWidth<T>; ++k)
      state = State::merge(call.op, state, State::of(call.op, pack[k], first + k));
    return state;
  }
};

template <class S>
struct Output {
  using State = S;
  Reduce call;

  LOCKSTEP_KERNEL_CODE State none() const { return State::none(); }
  LOCKSTEP_KERNEL_CODE State merge(State a, State b) const { return State::merge(call.op, a, b); }
  LOCKSTEP_KERNEL_CODE void write(int64_t line, State state) const { state.write(call, line); }
};

template <class State>
void reduce_elements(const Reduce& call, const Stream& stream) {
  reduce_lines(stream, {call.outer, call.length, call.inner}, Elements<State>{call}, Output<State>{call});
}

template <class State>
void reduce_packs(const Reduce& call, const Stream& stream) {
  visit_narrow(call.in_dtype, [&]<class T>(T) {
    reduce_lines(stream, {call.outer, call.length / kPackWidth<T>, 1}, Packs<State, T>{call},
                 Output<State>{call});
  });
}

bool has_packs(const Reduce& call) {
  return computes_in_float(call.in_dtype) && call.inner == 1 && aligned(call.in) &&
         call.length * element_size(call.in_dtype) % kPackBytes == 0;
}

template <class T, int N>
struct ColumnPacks {
  Reduce call;

  LOCKSTEP_KERNEL_CODE Pack<double, N> operator()(int64_t outer, int64_t position, int64_t inner) const {
    const auto pack = load_pack<T, N>(call.in, (outer * call.length + position) * call.inner + inner * N);
    Pack<double, N> wide;
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) wide[k] = pack[k];
    return wide;
  }
};

/// A smaller sum needs all the threads that it can get.
bool has_column_packs(const Reduce& call) {
  constexpr int64_t kFewestElements = 1 << 16;
  return call.op == Reduce::Op::Sum && computes_in_float(call.in_dtype) && aligned(call.in) &&
         call.inner * element_size(call.in_dtype) % kPackBytes == 0 &&
         call.outer * call.length * call.inner >= kFewestElements;
}

void sum_column_packs(const Reduce& call, const Stream& stream) {
  visit_narrow(call.in_dtype, [&]<class T>(T) {
    constexpr int kWidth = kPackWidth<T>;
    reduce_lines(stream, {call.outer, call.length, call.inner / kWidth}, ColumnPacks<T, kWidth>{call},
                 ColumnSums<double, kWidth>{call.out, call.out_dtype, call.divisor});
  });
}

void reduce(const Reduce& call, const Stream& stream) {
  if (has_column_packs(call)) return sum_column_packs(call, stream);
  if (has_packs(call))
    return call.sums() ? reduce_packs<TotalOf<float>>(call, stream)
                       : reduce_packs<Extreme<float>>(call, stream);
  visit_compute(call.in_dtype, [&]<class T>(T) {
    call.sums() ? reduce_elements<TotalOf<T>>(call, stream) : reduce_elements<Extreme<T>>(call, stream);
  });
}

}  // namespace
}  // namespace cuda

void Reduce::on_cuda(cuda::Stream& stream) const { cuda::reduce(*this, stream); }

}  // namespace lockstep::kernels
