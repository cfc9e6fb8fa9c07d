#include <cstdio>
#include <cstdlib>

#include <lockstep/kernels/runtime/processor.h>

void lockstep::kernels::check_processor() {
#ifdef __x86_64__
  __builtin_cpu_init();
  const int level = __builtin_cpu_supports("x86-64-v4")   ? 4
                    : __builtin_cpu_supports("x86-64-v3") ? 3
                    : __builtin_cpu_supports("x86-64-v2") ? 2
                                                          : 1;
  if (level >= kCompiledLevel) return;
  const char* features = kCompiledLevel == 4 ? "AVX-512" : kCompiledLevel == 3 ? "AVX2 and FMA" : "SSE4.2";
  std::fprintf(stderr,
               "lockstep: this build needs an x86-64-v%d processor (%s), and this one is x86-64-v%d; build "
               "Lockstep on this machine with -DLOCKSTEP_CPU=native\n",
               kCompiledLevel, features, level);
  std::_Exit(EXIT_FAILURE);
#endif
}
