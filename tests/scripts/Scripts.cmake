# Each case is a function in its script.
foreach(case IN ITEMS passes_on_a_sound_host keeps_going_past_a_crash_and_a_hang says_when_nccl_refuses_one_card
                      keeps_its_budget sanitizes_every_suite)
  add_test(NAME gpu-check.${case} COMMAND bash ${CMAKE_CURRENT_LIST_DIR}/gpu_check_test.sh ${case})
  set_tests_properties(gpu-check.${case} PROPERTIES TIMEOUT 120)
endforeach()

if(LOCKSTEP_WITH_CUDA)
  cmake_path(GET CUDAToolkit_BIN_DIR PARENT_PATH toolkit)
  foreach(case IN ITEMS takes_the_libraries_from_pip honours_cudaarchs leaves_out_cuda_for_an_old_card)
    add_test(NAME configure.${case} COMMAND bash ${CMAKE_CURRENT_LIST_DIR}/configure_test.sh ${case} ${toolkit}
                                            ${CUBLAS_LIBRARY} ${CUBLAS_INCLUDE_DIR} ${NVTX_INCLUDE_DIR})
    set_tests_properties(configure.${case} PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77)
  endforeach()
endif()
