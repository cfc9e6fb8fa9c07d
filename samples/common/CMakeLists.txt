# The objects are not tied to a backend, so that the tests can also link them to the emulated one.
add_library(samples_common_objects OBJECT flags.cc fashion.cc outputs.cc)
target_include_directories(samples_common_objects PUBLIC ..)
target_link_libraries(samples_common_objects PUBLIC lockstep_headers PRIVATE CLI11::CLI11)
# Optimising CLI11 would take far longer than parsing a command line.
set_source_files_properties(flags.cc PROPERTIES COMPILE_OPTIONS -O0)

add_library(samples_common STATIC $<TARGET_OBJECTS:samples_common_objects>)
target_include_directories(samples_common INTERFACE ..)
target_link_libraries(samples_common PUBLIC lockstep::lockstep)
