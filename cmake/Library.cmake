# The library, `lockstep::lockstep`. Its parts are object libraries, so that the tests can link the same
# host code to kernels compiled for the emulator.
find_package(Eigen3 3.4 REQUIRED NO_MODULE)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(ZLIB REQUIRED)
find_package(Threads REQUIRED)
find_package(Gloo CONFIG REQUIRED)
find_package(yaml-cpp REQUIRED)
# Version 0.8 renamed its target.
set(yaml_cpp yaml-cpp)
if(TARGET yaml-cpp::yaml-cpp)
  set(yaml_cpp yaml-cpp::yaml-cpp)
endif()
find_path(STB_INCLUDE_DIR stb_image_write.h PATH_SUFFIXES stb REQUIRED)

set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  set(baseline x86-64-v3)
endif()
set(LOCKSTEP_CPU "${baseline}" CACHE STRING "The -march of the CPU backend, such as x86-64-v3, x86-64-v4 or native")

file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS kernels/cpu/*.cc)
add_library(lockstep_cpu OBJECT ${cpu_sources})
target_link_libraries(lockstep_cpu PRIVATE lockstep_headers Eigen3::Eigen OpenMP::OpenMP_CXX)
# Nothing reads errno or floating-point traps, and loops vectorise only if they need not be kept exact.
target_compile_options(lockstep_cpu PRIVATE -ffp-contract=fast -fno-math-errno -fno-trapping-math)
if(LOCKSTEP_CPU)
  target_compile_options(lockstep_cpu PRIVATE -march=${LOCKSTEP_CPU})
endif()
# Tuned for an AMD processor, GCC reloads an operand of Eigen's GEMM kernel for every multiply, at 3/4 the speed.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  set_source_files_properties(kernels/cpu/multiply.cc PROPERTIES COMPILE_OPTIONS -mtune=haswell)
endif()
# oneDNN is opened at run time, so the build does not look for it.
set_source_files_properties(kernels/cpu/onednn/library.cc PROPERTIES
                            COMPILE_DEFINITIONS LOCKSTEP_WITH_ONEDNN=$<BOOL:${LOCKSTEP_ONEDNN}>)

set(host_sources)
foreach(folder IN LISTS LOCKSTEP_FOLDERS)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${folder}/*.cc)
  list(APPEND host_sources ${sources})
endforeach()
list(FILTER host_sources EXCLUDE REGEX "^(kernels/cpu|kernels/cuda|dist/transport/nccl|dist/launcher)/")
add_library(lockstep_host OBJECT ${host_sources})
target_link_libraries(lockstep_host PRIVATE lockstep_headers nlohmann_json::nlohmann_json ZLIB::ZLIB gloo ${yaml_cpp})
# The image decoders are optional, and in an object of their own, so only a program that reads images links them.
find_package(JPEG QUIET)
find_package(PNG QUIET)
set(image_decoders)
set(has_image_decoders 0)
if(JPEG_FOUND AND PNG_FOUND)
  set(image_decoders JPEG::JPEG PNG::PNG)
  set(has_image_decoders 1)
else()
  message(STATUS "Lockstep: read_image will throw, because libjpeg-dev or libpng-dev was not found")
endif()
set_source_files_properties(data/images/decoding.cc PROPERTIES
                            COMPILE_DEFINITIONS LOCKSTEP_WITH_IMAGE_DECODERS=${has_image_decoders})
set_source_files_properties(data/images/transform.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(lockstep_host PRIVATE ${image_decoders})
lockstep_unite(lockstep_host)
target_include_directories(lockstep_host SYSTEM PRIVATE ${STB_INCLUDE_DIR})
target_compile_options(lockstep_host PRIVATE $<$<CONFIG:Release,>:-O2>)

# A static library of everything but the compiled CUDA kernels, cudnn-frontend and the CUDA runtime.
function(lockstep_add_library name)
  add_library(${name} STATIC $<TARGET_OBJECTS:lockstep_host> $<TARGET_OBJECTS:lockstep_cpu>)
  target_link_libraries(${name} PUBLIC $<BUILD_INTERFACE:lockstep_headers>
                        PRIVATE OpenMP::OpenMP_CXX Threads::Threads ZLIB::ZLIB gloo ${yaml_cpp} ${CMAKE_DL_LIBS}
                                "$<BUILD_INTERFACE:${image_decoders}>")
  target_compile_features(${name} INTERFACE cxx_std_20)
  if(LOCKSTEP_WITH_CUDA)
    target_sources(${name} PRIVATE $<TARGET_OBJECTS:lockstep_cuda_host>)
  endif()
endfunction()

if(LOCKSTEP_WITH_CUDA)
  add_subdirectory(kernels/cuda)
  file(GLOB nccl_sources CONFIGURE_DEPENDS dist/transport/nccl/*.cc)
  target_sources(lockstep_cuda_host PRIVATE ${nccl_sources})
endif()
lockstep_add_library(lockstep)
add_library(lockstep::lockstep ALIAS lockstep)
if(LOCKSTEP_WITH_CUDA)
  target_sources(lockstep PRIVATE $<TARGET_OBJECTS:lockstep_cuda_kernels> $<TARGET_OBJECTS:lockstep_cudnn_frontend>)
  target_link_libraries(lockstep PRIVATE CUDA::cudart CUDA::cublasLt CUDA::cudnn CUDA::nccl)
endif()
