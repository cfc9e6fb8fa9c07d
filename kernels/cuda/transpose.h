#pragma once

#include <lockstep/kernels/cuda/runtime/stream.h>

namespace lockstep::kernels::cuda {

/// From dense [batch, rows, columns] to dense [batch, columns, rows], for elements of 16 bits.
struct Transposition {
  const void* from = nullptr;
  void* to = nullptr;
  int64_t batch = 0;
  int64_t rows = 0;
  int64_t columns = 0;
};

/// Does both in one launch.
void transpose(const Stream& stream, const Transposition& first, const Transposition& second = {});

}  // namespace lockstep::kernels::cuda
