# WandbTracker with the real wandb package, which install.sh fetches. All cases are one test, since importing
# the package takes longer than most of them.
add_executable(wandb_logger ${CMAKE_CURRENT_LIST_DIR}/logger.cc)
target_link_libraries(wandb_logger PRIVATE lockstep::lockstep)
target_compile_options(wandb_logger PRIVATE -O0)
add_test(NAME wandb COMMAND bash ${CMAKE_CURRENT_LIST_DIR}/run.sh $<TARGET_FILE_DIR:wandb_logger>)
set_tests_properties(wandb PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77)
