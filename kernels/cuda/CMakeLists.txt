# The CUDA backend. No library here links a runtime, so that tests can put the emulator in its place.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS *.cc)
list(FILTER host_sources EXCLUDE REGEX "/cudnn_frontend\\.cc$")
add_library(lockstep_cuda_host OBJECT ${host_sources})
target_include_directories(lockstep_cuda_host SYSTEM PRIVATE ${LOCKSTEP_NVIDIA_INCLUDE_DIRS})
target_link_libraries(lockstep_cuda_host PUBLIC lockstep_headers)
list(JOIN CMAKE_CUDA_ARCHITECTURES " and " architectures)
set_source_files_properties(runtime/architecture.cc PROPERTIES
                            COMPILE_DEFINITIONS "LOCKSTEP_CUDA_ARCHITECTURES=\"${architectures}\"")

# The frontend only describes graphs, and is slow enough to compile without being optimised.
add_library(lockstep_cudnn_frontend OBJECT vendor/cudnn_frontend.cc)
target_include_directories(lockstep_cudnn_frontend SYSTEM PRIVATE ${LOCKSTEP_NVIDIA_INCLUDE_DIRS})
target_link_libraries(lockstep_cudnn_frontend PRIVATE lockstep_headers)
target_compile_options(lockstep_cudnn_frontend PRIVATE -O0)
if(LOCKSTEP_WITH_CUDNN_FRONTEND)
  target_include_directories(lockstep_cudnn_frontend SYSTEM PRIVATE ${CUDNN_FRONTEND_INCLUDE_DIR})
  # Under another name it cannot clash with another version in the user's program, such as LibTorch's.
  target_compile_definitions(lockstep_cudnn_frontend PRIVATE LOCKSTEP_WITH_CUDNN_FRONTEND
    cudnn_frontend=lockstep_cudnn_frontend CUDNN_FRONTEND_SKIP_JSON_LIB NV_CUDNN_FRONTEND_DISABLE_LOGGING)
endif()

set(sources
  accumulate.cu adafactor.cu attention.cu copy_pieces.cu cross_entropy.cu dropout.cu embedding.cu
  for_each.cu gelu_bias_grad.cu layer_norm.cu map_packed.cu map_rows.cu map_strided.cu normalize.cu
  normalize_columns.cu normalize_second.cu pooling.cu reduce.cu rotary.cu row_norm.cu running_statistics.cu
  softmax.cu sort.cu update.cu weighted_product.cu)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set(LOCKSTEP_CUDA_KERNEL_SOURCES ${sources} CACHE INTERNAL "")

add_library(lockstep_cuda_kernels OBJECT ${sources})
target_link_libraries(lockstep_cuda_kernels PUBLIC lockstep_headers)
if(LOCKSTEP_WERROR)
  # scripts/check-kernels reads the PTX out of the objects.
  target_compile_options(lockstep_cuda_kernels PRIVATE --no-compress)
  # Register allocation differs between architectures, and only this one is held to it.
  if(CMAKE_CUDA_ARCHITECTURES STREQUAL "90")
    target_compile_options(lockstep_cuda_kernels PRIVATE -Xptxas=-warn-spills,-warn-lmem-usage,-Werror)
  endif()
endif()
