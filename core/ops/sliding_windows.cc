#include <lockstep/core/ops/sliding_windows.h>

namespace lockstep::detail {

SlidingWindows make_windows(const char* op, Size2d size, Size2d stride, Size2d padding, Size2d dilation) {
  const auto check = [op](const char* what, Size2d value, int64_t least) {
    if (value.height < least || value.width < least || value.height > INT32_MAX || value.width > INT32_MAX) {
      fail(op, ": the ", what, " must be at least ", least, " and below 2^31, got ",
           Shape{value.height, value.width});
    }
  };
  check("kernel size", size, 1);
  check("stride", stride, 1);
  check("padding", padding, 0);
  check("dilation", dilation, 1);
  return {
      {.size = size.height, .stride = stride.height, .padding = padding.height, .dilation = dilation.height},
      {.size = size.width, .stride = stride.width, .padding = padding.width, .dilation = dilation.width}};
}

SlidingWindows slide_over(const char* op, SlidingWindows windows, const Shape& image) {
  windows.rows.input = image[image.size() - 2];
  windows.columns.input = image[image.size() - 1];
  for (kernels::SlidingWindow* window : {&windows.rows, &windows.columns}) {
    const int64_t room = window->input + 2 * window->padding - window->dilation * (window->size - 1) - 1;
    if (room < 0)
      fail(op, ": a kernel of ", Shape{windows.rows.size, windows.columns.size}, " does not fit into ", image,
           " with this padding and dilation");
    window->output = room / window->stride + 1;
  }
  return windows;
}

void check_images(const char* op, const Tensor& x) {
  if (x.dim() != 3 && x.dim() != 4)
    fail(op, ": the input must be [N, C, H, W] or [C, H, W], got ", x.shape());
  if (x.size(-1) == 0 || x.size(-2) == 0) fail(op, ": the images of ", x.shape(), " have no pixels");
  check_floating(op, x);
}

}  // namespace lockstep::detail
