# The suite's tests of hub/ and of the pretrained models get their code as objects, which suit every backend.
set(model_objects lockstep_t5_objects language_model_objects image_classifier_objects fine_tuning_objects)
set(model_tests ${test_sources})
list(FILTER model_tests INCLUDE REGEX "/tests/hub/|/(t5|pretrained)_[^/]*$")
if(model_tests)
  foreach(program IN ITEMS lockstep_tests lockstep_tests_emulated lockstep_tests_checked)
    if(TARGET ${program})
      target_link_libraries(${program} PRIVATE ${model_objects} lockstep_hub_objects)
    endif()
  endforeach()
  foreach(objects IN LISTS model_objects)
    # Optimised with sanitizers, g++ warns falsely within std::regex.
    target_compile_options(${objects} PRIVATE ${sanitizers} $<$<BOOL:${LOCKSTEP_SANITIZE}>:-O0>)
  endforeach()
endif()

# Each case is a function in PROGRAM_test.sh.
function(lockstep_add_model_tests program)
  foreach(case IN LISTS ARGN)
    add_test(NAME ${program}.${case}
             COMMAND bash ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/${program}_test.sh $<TARGET_FILE:${program}> ${case})
    set_tests_properties(${program}.${case} PROPERTIES TIMEOUT 300)
  endforeach()
endfunction()

lockstep_add_model_tests(encoder_decoder
  learns_from_scratch fine_tunes_on_two_ranks resumes_after_a_signal refuses_bad_input makes_pairs_of_a_dictionary)
lockstep_add_model_tests(language_model
  learns_from_scratch tunes_adapters_on_two_ranks refuses_bad_input downloads_a_sharded_model)
if(has_image_decoders)
  add_executable(random_resnet ${CMAKE_CURRENT_LIST_DIR}/random_resnet.cc)
  target_link_libraries(random_resnet PRIVATE image_classifier_objects lockstep::hub)
  lockstep_add_model_tests(image_classifier fine_tunes_on_two_ranks refuses_bad_input)
endif()
