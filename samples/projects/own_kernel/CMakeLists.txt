# A project of its own, with a kernel for the CPU and one for CUDA. docs/extending.md explains it.
cmake_minimum_required(VERSION 3.25)
project(own_kernel LANGUAGES CXX)
find_package(lockstep 0.1 REQUIRED)

add_executable(own_kernel main.cc squared_relu.cc)
target_link_libraries(own_kernel PRIVATE lockstep::lockstep)

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  target_sources(own_kernel PRIVATE squared_relu.cu)
  target_compile_definitions(own_kernel PRIVATE WITH_CUDA)
  # Lockstep links the shared runtime, and a program should have only one.
  set_target_properties(own_kernel PROPERTIES CUDA_RUNTIME_LIBRARY Shared CUDA_STANDARD 20)
endif()

enable_testing()
add_test(NAME one_rank COMMAND own_kernel)
add_test(NAME two_ranks COMMAND lockstep::lockstep-run -n 2 -- $<TARGET_FILE:own_kernel>)
