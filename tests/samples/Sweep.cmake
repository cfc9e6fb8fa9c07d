# Each case is a function in sweep_test.sh.
foreach(case IN ITEMS resumes_after_sigkill runs_on_two_ranks
                      continues_a_sweep_whose_ids_came_from_sentencepiece refuses_bad_input)
  add_test(NAME sweep.${case} COMMAND bash ${CMAKE_CURRENT_LIST_DIR}/sweep_test.sh $<TARGET_FILE:sweep> ${case})
  set_tests_properties(sweep.${case} PROPERTIES TIMEOUT 300)
endforeach()
