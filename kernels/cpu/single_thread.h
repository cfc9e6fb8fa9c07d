#pragma once

namespace lockstep::kernels::cpu {

/// The team of one thread, for code that a GPU runs with a block.
struct SingleThread {
  int lane() const { return 0; }
  int size() const { return 1; }
  void sync() const {}
  template <class T, class Merge>
  T reduce(T value, Merge /*merge*/) const {
    return value;
  }
};

}  // namespace lockstep::kernels::cpu
