# Runs the real programs as a user would. Each case is a function in programs_test.sh.
function(lockstep_add_program_tests program)
  foreach(case IN LISTS ARGN)
    add_test(NAME ${program}.${case}
             COMMAND bash ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/programs_test.sh $<TARGET_FILE:${program}> ${case})
    set_tests_properties(${program}.${case} PROPERTIES TIMEOUT 300)
  endforeach()
endfunction()

lockstep_add_program_tests(wgan_gp
  trains_and_writes_its_outputs repeats_a_seed_in_fp16 saves_when_interrupted names_missing_data
  names_truncated_data names_wrong_data refuses_bad_flags refuses_cuda_without_a_gpu
  refuses_an_unwritable_folder prints_help resumes_on_two_ranks)
lockstep_add_program_tests(two_models
  survives_kills stops_all_ranks_on_sigterm shares_an_optimizer_with_the_same_result names_wrong_labels
  keeps_an_earlier_run writes_valid_files_with_its_streams_closed)
lockstep_add_program_tests(plateau cuts_equal_rates_wherever_it_validates)
lockstep_add_program_tests(workloads prints_json refuses_an_unknown_name)

# An iteration takes the emulator a minute, so this is for scripts/gpu/compare-losses, run by hand.
if(TARGET lockstep_emulated)
  add_executable(wgan_gp_emulated)
  target_link_libraries(wgan_gp_emulated PRIVATE wgan_gp_objects samples_common_objects lockstep_emulated)
endif()

foreach(program IN ITEMS lockstep-run wgan_gp two_models plateau encoder_decoder language_model image_classifier
                         sweep workloads scaling growth data_parallel_step kernel_bench)
  if(TARGET ${program})
    add_test(NAME ${program}.has_help_and_version
             COMMAND bash -ec [[ "$0" --help | grep -qe --; "$0" --version | grep -qF "$1" ]]
                     $<TARGET_FILE:${program}> ${PROJECT_VERSION})
  endif()
endforeach()
