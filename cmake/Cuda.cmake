# Finds the CUDA Toolkit and NVIDIA's libraries, and sets LOCKSTEP_WITH_CUDA and LOCKSTEP_NVIDIA_INCLUDE_DIRS.
set(LOCKSTEP_CUDA AUTO CACHE STRING "Build the CUDA backend: AUTO (when the toolkit is found), ON or OFF")
set_property(CACHE LOCKSTEP_CUDA PROPERTY STRINGS AUTO ON OFF)
set(LOCKSTEP_WITH_CUDA OFF)

macro(lockstep_go_without_cuda reason)
  if(LOCKSTEP_CUDA STREQUAL "ON")
    message(FATAL_ERROR "LOCKSTEP_CUDA is ON, but ${reason}")
  endif()
  message(STATUS "Lockstep: building for the CPU only, because ${reason}")
  return()
endmacro()

if(NOT LOCKSTEP_CUDA)
  lockstep_go_without_cuda("LOCKSTEP_CUDA is OFF")
endif()

find_package(CUDAToolkit 13.0 QUIET)
if(NOT CUDAToolkit_FOUND)
  lockstep_go_without_cuda("no CUDA Toolkit 13.0 or newer was found")
endif()

include(${CMAKE_CURRENT_LIST_DIR}/NvidiaLibrary.cmake)
lockstep_find_nvidia_libraries(missing)
if(missing)
  lockstep_go_without_cuda("${missing}")
endif()

# Sets NAME_INCLUDE_DIR to the folder of HEADER, and lets the build see what matches PATTERNS there.
function(lockstep_find_nvidia_headers name header patterns pip_package)
  if(NOT ${name}_INCLUDE_DIR)
    # The header beside the library comes first, so that the two are of one version.
    set(beside)
    if(${name}_LIBRARY)
      cmake_path(SET beside NORMALIZE ${${name}_LIBRARY}/../..)
    endif()
    lockstep_pip_folders(pip_folders ${pip_package})
    find_path(${name}_INCLUDE_DIR ${header} HINTS ${beside} ${${name}_ROOT} ENV ${name}_ROOT
              ${CUDAToolkit_INCLUDE_DIRS} PATHS ${pip_folders} PATH_SUFFIXES include)
  endif()
  if(NOT ${name}_INCLUDE_DIR)
    set(missing "${header} was not found (set ${name}_ROOT)" PARENT_SCOPE)
    return()
  endif()
  # pip's folder also has a set of the runtime's headers, often of another version than nvcc. A folder with only
  # this library's headers keeps those out. They are copies, because a compiler may follow a link and then find
  # the other set beside it.
  set(copies ${PROJECT_BINARY_DIR}/nvidia/${name})
  list(TRANSFORM patterns PREPEND ${${name}_INCLUDE_DIR}/)
  file(GLOB entries LIST_DIRECTORIES false RELATIVE ${${name}_INCLUDE_DIR} ${patterns})
  foreach(entry IN LISTS entries)
    configure_file(${${name}_INCLUDE_DIR}/${entry} ${copies}/${entry} COPYONLY NO_SOURCE_PERMISSIONS)
  endforeach()
  set(LOCKSTEP_NVIDIA_INCLUDE_DIRS ${copies} ${LOCKSTEP_NVIDIA_INCLUDE_DIRS} PARENT_SCOPE)
endfunction()

set(LOCKSTEP_NVIDIA_INCLUDE_DIRS ${CUDAToolkit_INCLUDE_DIRS})
lockstep_find_nvidia_headers(CUBLAS cublasLt.h cublas*.h cu${CUDAToolkit_VERSION_MAJOR})
lockstep_find_nvidia_headers(NVTX nvtx3/nvToolsExt.h "nvtx3/*;nvtx3/*/*" cu${CUDAToolkit_VERSION_MAJOR})
lockstep_find_nvidia_headers(CUDNN cudnn.h cudnn*.h cudnn)
lockstep_find_nvidia_headers(NCCL nccl.h nccl.h nccl)
if(missing)
  lockstep_go_without_cuda("${missing}")
endif()

# Unless the user has named some, one architecture keeps the build short: that of the first card that CUDA 13
# supports, or without any card the H100's.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(architectures $ENV{CUDAARCHS})
  if(NOT architectures)
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                    OUTPUT_VARIABLE cards ERROR_QUIET RESULT_VARIABLE failed)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${cards}")
    list(TRANSFORM cards REPLACE "\\." "")
    if(failed OR NOT cards)
      set(cards 90)
    endif()
    foreach(card IN LISTS cards)
      if(card GREATER_EQUAL 75 AND NOT architectures)
        set(architectures ${card})
      endif()
    endforeach()
  endif()
  if(NOT architectures)
    list(JOIN cards " and sm_" cards)
    lockstep_go_without_cuda(
      "the card here is sm_${cards} and CUDA 13 needs sm_75 or newer (to build for another, set CUDAARCHS)")
  endif()
  set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "CUDA architectures to compile for")
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
enable_language(CUDA)
# CMake 3.25.1 does not know nvcc's flag for C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
string(APPEND CMAKE_CUDA_FLAGS " --expt-relaxed-constexpr")
include(${CMAKE_CURRENT_LIST_DIR}/CudnnFrontend.cmake)
set(LOCKSTEP_WITH_CUDA ON)
message(STATUS "Lockstep: building with CUDA ${CUDAToolkit_VERSION} for architectures ${CMAKE_CUDA_ARCHITECTURES}")
