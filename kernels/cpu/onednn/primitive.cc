#include <algorithm>
#include <list>
#include <string_view>
#include <vector>

#include <lockstep/kernels/cpu/onednn/primitive.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels::cpu::onednn {
namespace {

bool is_reference(Handle descriptor) {
  const char* name = nullptr;
  check(library()->primitive_desc_query(descriptor, kQueryImplementation, 0, static_cast<void*>(&name)));
  return std::string_view(name).find("ref") != std::string_view::npos;
}

struct Entry {
  std::vector<int64_t> key;
  std::shared_ptr<const Primitive> primitive;
};

/// Most recently used first. Needs the `setup_mutex`.
std::list<Entry>& cache() {
  static auto* const entries = new std::list<Entry>;  // never destroyed: threads may outlive main
  return *entries;
}

}  // namespace

Layout::Layout(DType dtype, const Shape& sizes, const Shape& strides) {
  const Library& dnnl = *library();
  const int rank = sizes.size();
  const int type = dtype == DType::BF16 ? kBF16 : kF32;
  // oneDNN declares both as arrays of this length.
  int64_t all_sizes[kMostDimensions] = {};
  int64_t all_strides[kMostDimensions] = {};
  std::ranges::copy(sizes, all_sizes);
  std::ranges::copy(strides, all_strides);
  if (dnnl.version.major == 2) {
    check(strides.empty()
              ? dnnl.v2.memory_desc_init_by_tag(&struct_, rank, all_sizes, type, kAnyFormat)
              : dnnl.v2.memory_desc_init_by_strides(&struct_, rank, all_sizes, type, all_strides));
  } else if (strides.empty()) {
    handle_ = make_owned(dnnl.v3.memory_desc_create_with_tag, dnnl.v3.memory_desc_destroy, rank, all_sizes,
                         type, kAnyFormat);
  } else {
    handle_ = make_owned(dnnl.v3.memory_desc_create_with_strides, dnnl.v3.memory_desc_destroy, rank,
                         all_sizes, type, all_strides);
  }
}

Owned make_attributes(bool accumulate) {
  const Library& dnnl = *library();
  Owned attributes = make_owned(dnnl.primitive_attr_create, dnnl.primitive_attr_destroy);
  check(dnnl.primitive_attr_set_scratchpad_mode(attributes.get(), kCallersScratchpad));
  check(dnnl.primitive_attr_set_fpmath_mode(attributes.get(), kStrictMath));
  if (accumulate) {
    const Owned post_ops = make_owned(dnnl.post_ops_create, dnnl.post_ops_destroy);
    check(dnnl.version.major == 2 ? dnnl.v2.post_ops_append_sum(post_ops.get(), 1)
                                  : dnnl.v3.post_ops_append_sum(post_ops.get(), 1, 0, kTypeOfDestination));
    check(dnnl.primitive_attr_set_post_ops(attributes.get(), post_ops.get()));
  }
  return attributes;
}

Owned owned_descriptor(Status status, Handle descriptor) {
  // Falling back for lack of memory would make a run's bits depend on what is free.
  if (status == kOutOfMemory) check(status);
  return {status == 0 ? descriptor : nullptr, library()->primitive_desc_destroy};
}

std::shared_ptr<const Primitive> Primitive::find(std::span<const int64_t> key, const Describe& describe) {
  const std::lock_guard lock(setup_mutex());
  std::list<Entry>& entries = cache();
  const auto known =
      std::ranges::find_if(entries, [&](const Entry& entry) { return std::ranges::equal(entry.key, key); });
  if (known != entries.end()) {
    entries.splice(entries.begin(), entries, known);
    return known->primitive;
  }
  const OneThread one_thread;
  Owned descriptor = describe();
  const bool is_fast = descriptor && !is_reference(descriptor.get());
  entries.push_front({{key.begin(), key.end()},
                      is_fast ? std::make_shared<const Primitive>(std::move(descriptor)) : nullptr});
  if (entries.size() > kMostCached) entries.pop_back();
  return entries.front().primitive;
}

Primitive::Primitive(Owned descriptor)
    : descriptor_(std::move(descriptor)),
      primitive_(make_owned(library()->primitive_create, library()->primitive_destroy, descriptor_.get())) {}

const void* Primitive::layout_of(Role role) const {
  return library()->primitive_desc_query_md(descriptor_.get(), kQueryArgumentLayout, static_cast<int>(role));
}

void Primitive::run(std::initializer_list<Array> arrays) const {
  const Library& dnnl = *library();
  std::vector<Owned> memories;
  std::vector<Argument> arguments;
  const auto add = [&](Role role, const void* data) {
    memories.push_back(make_owned(dnnl.memory_create, dnnl.memory_destroy, layout_of(role), dnnl.engine,
                                  const_cast<void*>(data)));
    arguments.push_back({role, memories.back().get()});
  };
  for (const Array& array : arrays) add(array.role, array.data);
  Buffer scratch;
  if (const size_t bytes = dnnl.memory_desc_get_size(layout_of(Role::Scratchpad)); bytes > 0) {
    scratch = Buffer(runtime(), bytes);
    add(Role::Scratchpad, scratch.data());
  }

  const OneThread one_thread;
  const Owned stream = make_owned(dnnl.stream_create, dnnl.stream_destroy, dnnl.engine, kInOrderStream);
  check(dnnl.primitive_execute(primitive_.get(), stream.get(), static_cast<int>(arguments.size()),
                               arguments.data()));
  check(dnnl.stream_wait(stream.get()));
}

}  // namespace lockstep::kernels::cpu::onednn
