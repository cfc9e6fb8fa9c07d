// Only data, since this folder's code may not run on the processor that reads it.

#include <lockstep/kernels/runtime/processor.h>

#if defined(__AVX512VL__)
const int lockstep::kernels::kCompiledLevel = 4;
#elif defined(__AVX2__)
const int lockstep::kernels::kCompiledLevel = 3;
#elif defined(__SSE4_2__)
const int lockstep::kernels::kCompiledLevel = 2;
#else
const int lockstep::kernels::kCompiledLevel = 1;
#endif
