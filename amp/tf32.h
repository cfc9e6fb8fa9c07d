#pragma once

namespace lockstep::amp {

/// Until the end of the scope, this thread's f32 matrix products and convolutions on a GPU may use tensor
/// cores, which round their inputs to 10 bits of mantissa (TF32) and sum in fp32. Without it they are true
/// fp32. An op's gradients follow the choice of its forward, wherever backward is called. The CPU ignores it.
class [[nodiscard]] AllowTF32 {
 public:
  [[nodiscard]] explicit AllowTF32(bool allowed = true);
  AllowTF32(const AllowTF32&) = delete;
  AllowTF32& operator=(const AllowTF32&) = delete;
  ~AllowTF32();

 private:
  bool previous_;
};

}  // namespace lockstep::amp
