#include <algorithm>
#include <iostream>

#include <lockstep/core/autograd.h>
#include <lockstep/core/memory.h>
#include <lockstep/core/ops/in_place.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/op_observer.h>
#include <lockstep/kernels/runtime/capture.h>

namespace lockstep {

using namespace detail;

void* Tensor::address(std::optional<DType> expected, bool writes) const {
  const char* op = writes ? "data_ptr" : "const_data_ptr";
  if (expected && *expected != dtype())
    fail(op, ": the tensor of shape ", shape(), " is ", dtype(), ", not ", *expected,
         "; convert it with to()");
  if (thread_modes.grad) ++addresses_taken_while_recording;
  if (writes) {
    const NoGrad no_grad;
    begin_write(op, *this, {});
  } else {
    note_reads(Operands{*this});
  }
  return data(*this);
}

Tensor detail::wrap_blob(void* address, std::optional<DType> pointee, const Shape& shape,
                         const std::optional<Shape>& strides, BlobDeleter deleter,
                         const TensorOptions& options) {
  const char* op = "from_blob";
  const DType dtype = options.dtype.value_or(pointee.value_or(DType::F32));
  if (pointee && *pointee != dtype)
    fail(op, ": the pointer is to ", *pointee, ", but the options say ", dtype);
  check_sizes(op, shape);
  check_can_require_grad(op, options.requires_grad, dtype);
  if (strides &&
      (strides->size() != shape.size() || std::ranges::any_of(*strides, [](int64_t s) { return s < 0; })))
    fail(op, ": the shape ", shape, " needs as many strides, none negative, got ", *strides);
  if (address == nullptr && shape.numel() > 0) fail(op, ": the pointer is null, but the shape is ", shape);
  if (reinterpret_cast<uintptr_t>(address) % element_size(dtype) != 0)
    fail(op, ": the pointer is not aligned to the ", element_size(dtype), " bytes of ", dtype);
  if (deleter) kernels::refuse_in_capture("from_blob with a deleter");
  kernels::runtime(options.device);  // refuses a device that does not exist

  Tensor result = borrow(address, shape, dtype, options.device);
  if (strides) result = make_view(result, shape, *strides).detach();
  if (deleter) {
    const auto release = [address, bytes = shape.numel() > 0 ? 1 : 0, device = options.device,
                          deleter = std::move(deleter)](const Storage* /*none*/) {
      try {
        // Unlike `synchronize`, this leaves a bad index for the program to hear of.
        if (bytes > 0) kernels::runtime(device).start_read(address, bytes)->wait();
      } catch (const Error& error) {
        std::cerr << "lockstep: while memory from from_blob was released: " << error.what() << '\n';
      }
      deleter(address);
    };
    result.impl().storage->owner = std::shared_ptr<Storage>(nullptr, release);
  }
  return result.requires_grad_(options.requires_grad);
}

CUstream_st* current_stream(Device device) { return kernels::stream_of(device); }

}  // namespace lockstep
