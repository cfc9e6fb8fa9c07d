lockstep_add_model(lockstep_t5 examples.cc folder.cc layers.cc model.cc tasks.cc)

# Its headers are "encoder_decoder/tasks.h" and so on.
add_library(lockstep_t5 STATIC $<TARGET_OBJECTS:lockstep_t5_objects>)
target_link_libraries(lockstep_t5 PUBLIC samples_fine_tuning)

add_executable(encoder_decoder main.cc)
target_link_libraries(encoder_decoder PRIVATE lockstep_t5)
