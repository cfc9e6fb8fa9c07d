# Runs lockstep-run as a user would. Each case is a function in launcher_test.sh.
add_executable(lockstep_test_job ${CMAKE_CURRENT_LIST_DIR}/job.cc)
target_link_libraries(lockstep_test_job PRIVATE lockstep::lockstep)
target_compile_options(lockstep_test_job PRIVATE -O0)

foreach(case IN ITEMS
        trains passes_words_input_and_variables refuses_bad_usage reports_the_first_failure
        reports_a_rank_that_threw_though_it_exits_last lets_ranks_stop_together pauses_and_resumes
        kills_at_the_third_interrupt leaves_nothing_when_killed names_a_rank_killed_at_random
        runs_under_mpirun runs_under_mpiexec runs_on_two_hosts)
  add_test(NAME lockstep-run.${case}
           COMMAND bash ${CMAKE_CURRENT_LIST_DIR}/launcher_test.sh $<TARGET_FILE_DIR:lockstep-run> ${case})
  set_tests_properties(lockstep-run.${case} PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77)
endforeach()

# One test for all cases, since they share a cluster.
add_test(NAME slurm.runs_jobs
         COMMAND bash ${CMAKE_CURRENT_LIST_DIR}/slurm_test.sh $<TARGET_FILE_DIR:lockstep-run>)
set_tests_properties(slurm.runs_jobs PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77)
