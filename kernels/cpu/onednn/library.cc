#include <atomic>
#include <memory>

#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>

#include <lockstep/kernels/cpu/onednn/library.h>
#include <lockstep/kernels/runtime/environment.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::kernels::cpu::onednn {
namespace {

constexpr bool kBuiltWithOneDnn = LOCKSTEP_WITH_ONEDNN != 0;

[[maybe_unused]] const int kWatchesForks = pthread_atfork(
    [] { setup_mutex().lock(); }, [] { setup_mutex().unlock(); }, [] { setup_mutex().unlock(); });

template <class Function>
void find_function(void* file, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(file, name));
  if (function == nullptr) detail::fail("it has no ", name);
}

void find_functions(void* file, Library& found) {
#define LOCKSTEP_FIND(table, name) find_function(file, "dnnl_" #name, (table).name)
  LOCKSTEP_FIND(found, engine_create);
  LOCKSTEP_FIND(found, stream_create);
  LOCKSTEP_FIND(found, stream_wait);
  LOCKSTEP_FIND(found, stream_destroy);
  LOCKSTEP_FIND(found, memory_desc_get_size);
  LOCKSTEP_FIND(found, memory_create);
  LOCKSTEP_FIND(found, memory_destroy);
  LOCKSTEP_FIND(found, post_ops_create);
  LOCKSTEP_FIND(found, post_ops_destroy);
  LOCKSTEP_FIND(found, primitive_attr_create);
  LOCKSTEP_FIND(found, primitive_attr_set_scratchpad_mode);
  LOCKSTEP_FIND(found, primitive_attr_set_fpmath_mode);
  LOCKSTEP_FIND(found, primitive_attr_set_post_ops);
  LOCKSTEP_FIND(found, primitive_attr_destroy);
  LOCKSTEP_FIND(found, primitive_desc_query);
  LOCKSTEP_FIND(found, primitive_desc_query_md);
  LOCKSTEP_FIND(found, primitive_desc_destroy);
  LOCKSTEP_FIND(found, reorder_primitive_desc_create);
  LOCKSTEP_FIND(found, primitive_create);
  LOCKSTEP_FIND(found, primitive_execute);
  LOCKSTEP_FIND(found, primitive_destroy);
  LOCKSTEP_FIND(found, sgemm);
  if (found.version.major == 2) {
    LOCKSTEP_FIND(found.v2, memory_desc_init_by_strides);
    LOCKSTEP_FIND(found.v2, post_ops_append_sum);
    LOCKSTEP_FIND(found.v2, matmul_desc_init);
    LOCKSTEP_FIND(found.v2, memory_desc_init_by_tag);
    LOCKSTEP_FIND(found.v2, dilated_convolution_forward_desc_init);
    LOCKSTEP_FIND(found.v2, dilated_convolution_backward_data_desc_init);
    LOCKSTEP_FIND(found.v2, dilated_convolution_backward_weights_desc_init);
    LOCKSTEP_FIND(found.v2, primitive_desc_create);
  } else {
    LOCKSTEP_FIND(found.v3, memory_desc_create_with_strides);
    LOCKSTEP_FIND(found.v3, memory_desc_destroy);
    LOCKSTEP_FIND(found.v3, post_ops_append_sum);
    LOCKSTEP_FIND(found.v3, matmul_primitive_desc_create);
    LOCKSTEP_FIND(found.v3, memory_desc_create_with_tag);
    LOCKSTEP_FIND(found.v3, convolution_forward_primitive_desc_create);
    LOCKSTEP_FIND(found.v3, convolution_backward_data_primitive_desc_create);
    LOCKSTEP_FIND(found.v3, convolution_backward_weights_primitive_desc_create);
  }
#undef LOCKSTEP_FIND
}

/// We split the work ourselves, and keep oneDNN on the calling thread through OpenMP. A build on TBB or on a
/// second OpenMP library would start threads of its own under each of ours.
bool obeys_our_openmp(void* file, const Version& version) {
  if (version.cpu_runtime == kSequentialRuntime) return true;
  return version.cpu_runtime == kOpenMpRuntime &&
         dlsym(file, "omp_get_max_threads") == dlsym(RTLD_DEFAULT, "omp_get_max_threads");
}

/// Throws the reason if this file is of no use. It stays open even then, since it may have exit handlers.
std::unique_ptr<Library> open_library(const char* name) {
  void* file = dlopen(name, RTLD_LAZY | RTLD_LOCAL);
  if (file == nullptr) detail::fail(dlerror());
  auto found = std::make_unique<Library>();
  const Version* (*version)() = nullptr;
  find_function(file, "dnnl_version", version);
  found->version = *version();
  if (found->version.major != 3 && (found->version.major != 2 || found->version.minor < 6))
    detail::fail("its version is ", found->version.major, ".", found->version.minor, ", not 2.6 to 3.x");
  if (!obeys_our_openmp(file, found->version)) detail::fail("its threads are not this program's OpenMP's");
  find_functions(file, *found);
  if (found->engine_create(&found->engine, kCpuEngine, 0) != 0) detail::fail("it has no CPU engine");
  return found;
}

struct Search {
  std::unique_ptr<Library> library;
  std::string why_none;
};

Search search_now() {
  if (!kBuiltWithOneDnn) return {nullptr, "Lockstep was built with -DLOCKSTEP_ONEDNN=OFF"};
  std::string reasons;
  for (const char* name : {"libdnnl.so.3", "libdnnl.so.2"}) {
    try {
      return {open_library(name), ""};
    } catch (const Error& error) {
      reasons += detail::concat(reasons.empty() ? "" : ", and ", name, " is of no use (", error.what(), ")");
    }
  }
  return {nullptr, reasons};
}

/// Not a plain static, whose guard a child of `fork` could inherit held.
const Search& search() {
  static constinit std::atomic<const Search*> result = nullptr;  // never destroyed: threads may outlive main
  if (result == nullptr) {
    const std::lock_guard lock(setup_mutex());
    if (result == nullptr) result = new Search(search_now());
  }
  return *result;
}

Use use_in_environment() {
  const std::string value = detail::environment_variable("LOCKSTEP_ONEDNN").value_or("auto");
  if (value == "auto") return Use::WhereItWins;
  if (value == "never") return Use::Never;
  if (value == "always") return Use::Always;
  detail::fail("LOCKSTEP_ONEDNN must be auto, never or always, got '", value, "'");
}

constexpr int kUnread = -1;
constinit std::atomic<int> chosen_use = kUnread;

}  // namespace

const Library* library() { return search().library.get(); }

std::string why_no_library() { return search().why_none; }

void check(Status status) {
  if (status == kOutOfMemory)
    throw OutOfMemoryError(
        "oneDNN: the host is out of memory; use a smaller input, or raise the memory limit");
  if (status != 0)
    detail::fail("oneDNN: a call failed with status ", status,
                 "; set LOCKSTEP_ONEDNN=never to do without it");
}

OneThread::OneThread() : before_(omp_get_max_threads()) { omp_set_num_threads(1); }

OneThread::~OneThread() { omp_set_num_threads(before_); }

std::mutex& setup_mutex() {
  static constinit std::mutex mutex;
  return mutex;
}

Use use() {
  if (chosen_use == kUnread) set_use(use_in_environment());
  return static_cast<Use>(chosen_use.load());
}

void set_use(Use value) {
  if (value == Use::Always && library() == nullptr) {
    detail::fail("LOCKSTEP_ONEDNN is 'always', but ", why_no_library(),
                 "; unset it to use Lockstep's own kernels");
  }
  chosen_use = static_cast<int>(value);
}

}  // namespace lockstep::kernels::cpu::onednn
