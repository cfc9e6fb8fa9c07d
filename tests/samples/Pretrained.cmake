# The suite's tests of the T5 sample get its code as objects, which suit every backend.
set(t5_tests ${test_sources})
list(FILTER t5_tests INCLUDE REGEX "/[^/]*t5_[^/]*$")
if(t5_tests)
  foreach(program IN ITEMS lockstep_tests lockstep_tests_emulated lockstep_tests_checked)
    if(TARGET ${program})
      target_link_libraries(${program} PRIVATE lockstep_t5_objects)
    endif()
  endforeach()
  target_compile_options(lockstep_t5_objects PRIVATE ${sanitizers})
endif()

# Each case is a function in encoder_decoder_test.sh.
foreach(case IN ITEMS learns_from_scratch fine_tunes_on_two_ranks resumes_after_a_signal refuses_bad_input
                      makes_pairs_of_a_dictionary)
  add_test(NAME encoder_decoder.${case}
           COMMAND bash ${CMAKE_CURRENT_LIST_DIR}/encoder_decoder_test.sh $<TARGET_FILE:encoder_decoder> ${case})
  set_tests_properties(encoder_decoder.${case} PROPERTIES TIMEOUT 300)
endforeach()
