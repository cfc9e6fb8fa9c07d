#pragma once

#include <lockstep/data/image.h>

namespace lockstep::detail {

struct Png {
  int channels = 0;
  int height = 0;
  int width = 0;
  std::string bytes = {};
};

/// The file that `save_image` would write. `op` starts the error messages.
Png encode_png(const char* op, const Tensor& images, const data::GridOptions& options = {});

}  // namespace lockstep::detail
