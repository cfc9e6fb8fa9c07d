# The objects are not tied to a backend, so that the tests can also link them to the emulated one.
add_library(samples_common_objects OBJECT flags.cc fashion.cc outputs.cc)
target_include_directories(samples_common_objects PUBLIC ..)
target_link_libraries(samples_common_objects PUBLIC lockstep_headers PRIVATE CLI11::CLI11)
# Optimising CLI11 would take far longer than parsing a command line.
set_source_files_properties(flags.cc PROPERTIES COMPILE_OPTIONS -O0)

add_library(samples_common STATIC $<TARGET_OBJECTS:samples_common_objects>)
target_include_directories(samples_common INTERFACE ..)
target_link_libraries(samples_common PUBLIC lockstep::lockstep)

# lockstep_add_model(NAME SOURCE...): a sample's code without its command line, as NAME_objects. The time goes into
# the library's kernels, so more than -O1 would only slow the build.
function(lockstep_add_model name)
  add_library(${name}_objects OBJECT ${ARGN})
  target_include_directories(${name}_objects PUBLIC ${PROJECT_SOURCE_DIR}/samples)
  target_link_libraries(${name}_objects PUBLIC lockstep_headers)
  target_compile_options(${name}_objects PRIVATE $<$<CONFIG:Release>:-O1>)
  lockstep_unite(${name}_objects)
endfunction()

lockstep_add_model(fine_tuning fine_tune.cc lines.cc)
add_library(samples_fine_tuning STATIC $<TARGET_OBJECTS:fine_tuning_objects> commands.cc)
target_link_libraries(samples_fine_tuning PUBLIC samples_common lockstep::hub)
