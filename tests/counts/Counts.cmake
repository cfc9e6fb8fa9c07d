# count_work runs the benchmark's workloads on the emulator. Only checked kernels report their bytes.
if(NOT TARGET lockstep_emulated)
  return()
endif()
find_package(CLI11 2.1 REQUIRED)

set(counting_library $<IF:$<BOOL:${LOCKSTEP_CHECKED_EMULATOR}>,lockstep_checked,lockstep_emulated>)
add_library(counting_objects OBJECT counts/count.cc counts/table.cc)
target_link_libraries(counting_objects PUBLIC workload_objects ${counting_library})
target_compile_options(counting_objects PUBLIC -O0)
lockstep_unite(counting_objects)

add_executable(count_work counts/main.cc)
target_link_libraries(count_work PRIVATE counting_objects workload_objects lockstep_t5_objects fine_tuning_objects
                      lockstep_hub_objects CLI11::CLI11)

# Tests that leave a process unable to compute: of the counting itself, and of the real cuDNN's plans.
add_executable(dry_run_tests counts/count_test.cc counts/cudnn_plans_test.cc
               $<TARGET_OBJECTS:lockstep_cudnn_frontend>)
target_link_libraries(dry_run_tests PRIVATE counting_objects workload_objects lockstep_t5_objects fine_tuning_objects
                      lockstep_hub_objects GTest::gtest_main)
target_compile_definitions(dry_run_tests PRIVATE LOCKSTEP_WITH_CUDNN_FRONTEND=$<BOOL:${LOCKSTEP_WITH_CUDNN_FRONTEND}>)
lockstep_unite(dry_run_tests)
add_test(NAME dry_runs.counts COMMAND dry_run_tests --gtest_filter=-*RealCudnn*)
add_test(NAME dry_runs.real_cudnn_plans COMMAND dry_run_tests --gtest_filter=*RealCudnn*)
add_test(NAME dry_runs.a_broken_cudnn_is_named
         COMMAND bash ${CMAKE_CURRENT_LIST_DIR}/broken_cudnn_test.sh $<TARGET_FILE:dry_run_tests> ${CUDNN_LIBRARY})

# Without a driver, newer versions of cuDNN still need some libcuda.so.1 to load. The toolkit's stub will do.
if(CUDA_cuda_driver_LIBRARY)
  set(driver ${CMAKE_CURRENT_BINARY_DIR}/stub_driver)
  file(MAKE_DIRECTORY ${driver})
  file(CREATE_LINK ${CUDA_cuda_driver_LIBRARY} ${driver}/libcuda.so.1 SYMBOLIC)
  set_tests_properties(dry_runs.real_cudnn_plans dry_runs.a_broken_cudnn_is_named PROPERTIES
                       ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_append:${driver})
endif()

# The page's table is the limit, so a count can rise only with a change to the docs.
add_test(NAME count_work.stays_within_the_documented_counts
         COMMAND count_work --no-bytes --limits ${PROJECT_SOURCE_DIR}/docs/performance.md)
if(LOCKSTEP_CHECKED_EMULATOR)
  add_test(NAME count_work.stays_within_the_documented_bytes
           COMMAND count_work update_many mlp_step gpt2_step gpt2_step_fused resnet50_step resnet50_step_fused
                   --limits ${PROJECT_SOURCE_DIR}/docs/performance.md)
endif()
