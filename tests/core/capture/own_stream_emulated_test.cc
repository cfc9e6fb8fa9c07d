// A user's own call into CUDA, on the library's stream.

#include <cuda_runtime_api.h>

#include "support/support.h"

namespace lockstep::test {
namespace {

TEST(CurrentStream, OrdersAnOwnCallAmongTheOpsAndHasItCaptured) {
  if (device().is_cpu()) GTEST_SKIP() << "the CPU has no stream";
  const auto copy = [](const Tensors& inputs) {
    const Tensor y = empty(inputs[0].shape(), on_device());
    EXPECT_EQ(cudaMemcpyAsync(y.data_ptr<float>(), inputs[0].const_data_ptr<float>(),
                              y.numel() * sizeof(float), cudaMemcpyDeviceToDevice, current_stream(device())),
              cudaSuccess);
    return y;
  };
  CudaGraph graph(device(), [&](const Tensors& inputs) {
    const Tensor x = inputs[0].clone().requires_grad_();
    const Tensor y = custom_op("copy", {x + 1}, copy,
                               [](const BackwardContext& context) { return Tensors{context.grad_output}; });
    return Tensors{grad(square(y).sum(), x)};
  });
  for (const double value : {1, 2, 3, 4}) EXPECT_TRUE(equals(graph({vec({value})})[0], {2 * (value + 1)}));
  EXPECT_EQ(graph.replays(), 2);
}

}  // namespace
}  // namespace lockstep::test
