#include "squared_relu.h"

using namespace lockstep;

Tensor squared_relu(const Tensor& x) {
  const auto forward = [](const std::vector<Tensor>& inputs) {
    // Under autocast the input may have 16 bits, and any input may be strided.
    const Tensor in = inputs[0].to(DType::F32).contiguous();
    const Tensor out = empty(in.shape(), {.device = in.device()});
    const float* from = in.const_data_ptr<float>();
    float* to = out.data_ptr<float>();
    if (in.device().is_cpu()) {
      for (int64_t i = 0; i < in.numel(); ++i) to[i] = from[i] <= 0 ? 0 : from[i] * from[i];
      return out;
    }
#ifdef WITH_CUDA
    if (const char* error = launch_squared_relu(from, to, in.numel(), current_stream(in.device())))
      throw Error(error);
    return out;
#else
    throw Error("squared_relu: this program was built without CUDA");
#endif
  };
  return custom_op("squared_relu", {x}, forward, [](const BackwardContext& context) {
    return std::vector{2 * relu(context.inputs[0]) * context.grad_output};
  });
}
