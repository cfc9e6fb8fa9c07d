#include <algorithm>
#include <vector>

#include <lockstep/kernels/calls/reduce.h>
#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/parallel.h>

namespace lockstep::kernels {
namespace cpu {
namespace {

constexpr int64_t kTile = 4096;
constexpr int64_t kMostColumns = 256;
constexpr int64_t kEnoughJobs = 64;

/// Folds dense [rows, columns] values, the first of which is row `first_row`, into one state per column.
template <class State, class T>
void fold(Reduce::Op op, State* states, const T* values, int64_t rows, int64_t columns, int64_t first_row) {
  // One long sum is dealt out to independent lanes, which vectorise and hide the latency of the additions.
  constexpr int64_t kLanes = 32;
  if (std::is_same_v<State, TotalOf<T>> && columns == 1 && rows >= 2 * kLanes) {
    State lanes[kLanes] = {};
    for (; rows >= kLanes; rows -= kLanes, values += kLanes) {
      for (int64_t i = 0; i < kLanes; ++i) lanes[i] = State::merge(op, lanes[i], State::of(op, values[i], 0));
    }
    for (const State& lane : lanes) *states = State::merge(op, *states, lane);
  }
  for (int64_t row = 0; row < rows; ++row, values += columns) {
    for (int64_t i = 0; i < columns; ++i)
      states[i] = State::merge(op, states[i], State::of(op, values[i], first_row + row));
  }
}

/// A job is a strip of columns over a span of rows. Rows are split only where strips are too few to
/// share out, and by size alone, so the result does not depend on the number of threads.
template <class State, class T>
void reduce(const Reduce& call) {
  const int64_t columns = std::min(call.inner, kMostColumns);
  const int64_t strips_across = ceil_div(call.inner, columns);
  const int64_t strips = call.outer * strips_across;
  const int64_t splits =
      std::clamp(call.length * columns / kGrain, int64_t{1}, ceil_div(kEnoughJobs, strips));
  const int64_t span = ceil_div(call.length, splits);
  const int64_t outputs = call.outer * call.inner;
  std::vector<State> partial(splits > 1 ? splits * outputs : 0);

  parallel_for(strips * splits, span * columns, [&](int64_t begin, int64_t end) {
    alignas(64) T scratch[kTile];
    State states[kMostColumns];
    for (int64_t job = begin; job < end; ++job) {
      const int64_t split = job % splits;
      const int64_t outer = job / splits / strips_across;
      const int64_t column = job / splits % strips_across * columns;
      const int64_t width = std::min(columns, call.inner - column);
      const int64_t last_row = std::min(call.length, (split + 1) * span);
      std::fill_n(states, width, State::none());
      for (int64_t row = split * span; row < last_row; row += kTile / columns) {
        const Tile tile{
            .rows = std::min(kTile / columns, last_row - row), .columns = width, .row_stride = call.inner};
        const void* data = advance(call.in, call.in_dtype, (outer * call.length + row) * call.inner + column);
        fold(call.op, states, view_tile(scratch, data, call.in_dtype, tile), tile.rows, width, row);
      }
      const int64_t position = outer * call.inner + column;
      if (splits > 1) {
        std::copy_n(states, width, &partial[split * outputs + position]);
      } else {
        for (int64_t i = 0; i < width; ++i) states[i].write(call, position + i);
      }
    }
  });

  for (int64_t position = 0; splits > 1 && position < outputs; ++position) {
    State state = State::none();
    for (int64_t split = 0; split < splits; ++split)
      state = State::merge(call.op, state, partial[split * outputs + position]);
    state.write(call, position);
  }
}

}  // namespace
}  // namespace cpu

void Reduce::on_cpu() const {
  visit_compute(in_dtype, [&]<class T>(T) {
    sums() ? cpu::reduce<TotalOf<T>, T>(*this) : cpu::reduce<Extreme<T>, T>(*this);
  });
}

}  // namespace lockstep::kernels
