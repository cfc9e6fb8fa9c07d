#pragma once

// A primitive is oneDNN's compiled kernel for one operation on arrays of fixed sizes and strides. This file
// describes, caches and runs them, whatever the operation. It all needs a `library()`.

#include <functional>
#include <initializer_list>
#include <memory>
#include <span>

#include <lockstep/kernels/cpu/onednn/library.h>
#include <lockstep/kernels/dtype.h>
#include <lockstep/kernels/shape.h>

namespace lockstep::kernels::cpu::onednn {

/// A handle, with the function that destroys it.
using Owned = std::unique_ptr<void, Status (*)(Handle)>;

/// The dtype (f32 or bf16), sizes and strides of an array, as oneDNN's memory descriptor.
class Layout {
 public:
  /// Without `strides`, a primitive chooses the order that suits it.
  Layout(DType dtype, const Shape& sizes, const Shape& strides = {});

  const void* get() const { return handle_ ? handle_.get() : &struct_; }

 private:
  Version2Layout struct_ = {};
  Owned handle_ = {nullptr, nullptr};
};

/// The attributes for any primitive: we supply its scratch space, and it computes f32 in f32. With
/// `accumulate` it adds to its destination.
Owned make_attributes(bool accumulate);

/// What a call that makes a primitive descriptor has given: null if oneDNN refused the operation.
Owned owned_descriptor(Status status, Handle descriptor);

class Primitive {
 public:
  struct Array {
    Role role;
    const void* data;
  };

  /// Returns a new primitive descriptor, or a null one if oneDNN refuses the operation.
  using Describe = std::function<Owned()>;

  /// What a key starts with.
  enum Operation : int64_t { kMatmul, kConvolution };

  /// The primitive for `key`, which must determine all that `describe` does, the kind of operation included.
  /// Null if oneDNN has none, or only its reference loops, which are far slower than our kernels.
  static std::shared_ptr<const Primitive> find(std::span<const int64_t> key, const Describe& describe);
  /// How many keys `find` remembers. It forgets the one that was asked for longest ago.
  static constexpr int kMostCached = 1024;

  explicit Primitive(Owned descriptor);

  /// How it wants that array, for as long as it lives.
  const void* layout_of(Role role) const;

  /// Runs on the calling thread alone. Any number of threads may run one primitive at once.
  void run(std::initializer_list<Array> arrays) const;

 private:
  Owned descriptor_;
  Owned primitive_;
};

/// Makes a handle with `create(&handle, arguments...)`.
template <class Create, class... Arguments>
Owned make_owned(Create create, Status (*destroy)(Handle), Arguments... arguments) {
  Handle handle = nullptr;
  check(create(&handle, arguments...));
  return {handle, destroy};
}

}  // namespace lockstep::kernels::cpu::onednn
