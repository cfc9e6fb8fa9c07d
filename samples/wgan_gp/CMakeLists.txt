# The tests also link this object to the emulator.
add_library(wgan_gp_objects OBJECT main.cc)
target_link_libraries(wgan_gp_objects PRIVATE samples_common_objects)

add_executable(wgan_gp)
target_link_libraries(wgan_gp PRIVATE wgan_gp_objects samples_common)
