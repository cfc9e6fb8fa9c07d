# The objects are not tied to a backend, so that the tests can also link them to the emulated one.
add_library(workload_objects OBJECT workloads.cc)
target_include_directories(workload_objects PUBLIC . ${PROJECT_SOURCE_DIR}/samples)
target_link_libraries(workload_objects PUBLIC lockstep_headers)

add_executable(workloads main.cc)
target_link_libraries(workloads PRIVATE workload_objects lockstep_t5 samples_common)

add_executable(scaling scaling.cc)
target_link_libraries(scaling PRIVATE samples_common)

add_executable(growth growth.cc)
target_link_libraries(growth PRIVATE lockstep_t5 samples_common)

add_executable(pretrained pretrained.cc)
target_link_libraries(pretrained PRIVATE language_model_objects samples_fine_tuning)

add_executable(data_parallel_step data_parallel_step.cc)
target_link_libraries(data_parallel_step PRIVATE samples_common)

add_executable(sharding sharding.cc)
target_link_libraries(sharding PRIVATE samples_common)

# What compare.py and compare_pretrained.py run.
add_custom_target(bench DEPENDS pretrained workloads scaling data_parallel_step lockstep-run)

find_package(benchmark 1.7 QUIET)
if(benchmark_FOUND)
  add_subdirectory(kernels)
else()
  message(STATUS "Lockstep: leaving out kernel_bench, because Google Benchmark (libbenchmark-dev) was not found")
endif()
