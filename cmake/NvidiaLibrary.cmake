# Finds NVIDIA's libraries, for the build and for the installed package. Many GPU hosts have only nvcc and the
# runtime in their toolkit, and the rest from pip, so each library is looked for under NAME_ROOT (a CMake or
# environment variable), in the toolkit, in the system's folders, and last in NVIDIA's pip packages.

# Sets the variable named by RESULT to the folders nvidia/PACKAGE that python3 sees.
function(lockstep_pip_folders result package)
  execute_process(COMMAND python3 -c "import nvidia; print(*nvidia.__path__, sep=';', end='')"
                  OUTPUT_VARIABLE folders ERROR_QUIET)
  list(TRANSFORM folders APPEND /${package})
  set(${result} ${folders} PARENT_SCOPE)
endfunction()

# Sets NAME_LIBRARY, and makes the target CUDA::LIBRARY. pip has a library only under its SONAME.
function(lockstep_find_nvidia_library name library soversion pip_package)
  if(TARGET CUDA::${library} AND CUDA_${library}_LIBRARY)  # the toolkit has it
    set(${name}_LIBRARY ${CUDA_${library}_LIBRARY} CACHE FILEPATH "" FORCE)
  elseif(NOT ${name}_LIBRARY)
    lockstep_pip_folders(pip_folders ${pip_package})
    find_library(${name}_LIBRARY NAMES ${library} lib${library}.so.${soversion} NAMES_PER_DIR
                 HINTS ${${name}_ROOT} ENV ${name}_ROOT ${CUDAToolkit_LIBRARY_DIR} PATHS ${pip_folders}
                 PATH_SUFFIXES lib lib64)
  endif()
  if(NOT ${name}_LIBRARY)
    return()
  endif()
  message(STATUS "Lockstep: found ${${name}_LIBRARY}")
  if(NOT TARGET CUDA::${library})
    # As a shared library, its folder goes into the run path of each program that links it.
    add_library(CUDA::${library} SHARED IMPORTED)
    set_target_properties(CUDA::${library} PROPERTIES IMPORTED_LOCATION ${${name}_LIBRARY}
                                                      IMPORTED_SONAME lib${library}.so.${soversion})
  endif()
endfunction()

# Makes the targets CUDA::cublasLt, CUDA::cudnn and CUDA::nccl, or says in the variable named by MISSING why it
# cannot.
function(lockstep_find_nvidia_libraries missing)
  set(major ${CUDAToolkit_VERSION_MAJOR})
  lockstep_find_nvidia_library(CUBLAS cublasLt ${major} cu${major})
  lockstep_find_nvidia_library(CUDNN cudnn 9 cudnn)
  lockstep_find_nvidia_library(NCCL nccl 2 nccl)
  set(problems)
  if(NOT TARGET CUDA::cublasLt)
    list(APPEND problems "cuBLASLt ${major} was not found (set CUBLAS_ROOT, or pip install nvidia-cublas)")
  endif()
  if(NOT TARGET CUDA::cudnn)
    list(APPEND problems "cuDNN 9 was not found (set CUDNN_ROOT, or pip install nvidia-cudnn-cu${major})")
  endif()
  if(NOT TARGET CUDA::nccl)
    list(APPEND problems "NCCL 2 was not found (set NCCL_ROOT, or pip install nvidia-nccl-cu${major})")
  endif()
  list(JOIN problems ", and " problems)
  set(${missing} "${problems}" PARENT_SCOPE)
endfunction()
