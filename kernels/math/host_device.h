#pragma once

// LOCKSTEP_HD marks code that both backends run. LOCKSTEP_KERNEL_CODE marks shared code that nvcc
// must compile for the device alone, because its CUDA instantiation uses barriers.
#ifdef __CUDACC__
#define LOCKSTEP_HD __host__ __device__ __forceinline__
#define LOCKSTEP_KERNEL_CODE __device__ __forceinline__
#else
#define LOCKSTEP_HD inline
#define LOCKSTEP_KERNEL_CODE inline
#endif

#ifdef __CUDA_ARCH__
#define LOCKSTEP_UNROLL _Pragma("unroll")
#else
#define LOCKSTEP_UNROLL
#endif
