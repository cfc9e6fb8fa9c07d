# Runs lockstep-run as a user would. Each case is a function in launcher_test.sh.
add_executable(lockstep_test_job ${CMAKE_CURRENT_LIST_DIR}/job.cc)
target_link_libraries(lockstep_test_job PRIVATE lockstep::lockstep)
target_compile_options(lockstep_test_job PRIVATE -O0)

add_executable(lockstep_many_ranks ${CMAKE_CURRENT_LIST_DIR}/many_ranks.cc)
target_compile_options(lockstep_many_ranks PRIVATE -O0)
if(LOCKSTEP_WITH_CUDA)
  # Merely loading cuBLASLt takes 90 MB in each process, which 256 of them cannot afford. This program stays on the
  # CPU, so it takes the library without cuBLASLt, cuDNN and NCCL, and leaves the calls into them unresolved.
  add_dependencies(lockstep_many_ranks lockstep)
  target_link_libraries(lockstep_many_ranks PRIVATE $<TARGET_FILE:lockstep> lockstep_headers OpenMP::OpenMP_CXX gloo
                                                    ZLIB::ZLIB CUDA::cudart ${CMAKE_DL_LIBS})
  target_link_options(lockstep_many_ranks PRIVATE -no-pie LINKER:--unresolved-symbols=ignore-all)
else()
  target_link_libraries(lockstep_many_ranks PRIVATE lockstep::lockstep)
endif()

foreach(case IN ITEMS
        trains passes_words_input_and_variables refuses_bad_usage reports_the_first_failure
        reports_a_rank_that_threw_though_it_exits_last lets_ranks_stop_together pauses_and_resumes
        kills_at_the_third_interrupt leaves_nothing_when_killed names_a_rank_killed_at_random
        scales_to_hundreds_of_ranks names_one_of_hundreds_killed_at_random
        runs_under_mpirun runs_under_mpiexec runs_on_two_hosts)
  add_test(NAME lockstep-run.${case}
           COMMAND bash ${CMAKE_CURRENT_LIST_DIR}/launcher_test.sh $<TARGET_FILE_DIR:lockstep-run> ${case})
  set_tests_properties(lockstep-run.${case} PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77)
endforeach()

# One test for all cases, since they share a cluster.
add_test(NAME slurm.runs_jobs
         COMMAND bash ${CMAKE_CURRENT_LIST_DIR}/slurm_test.sh $<TARGET_FILE_DIR:lockstep-run>)
set_tests_properties(slurm.runs_jobs PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77)
