# It does not link the library, so that it starts at once and needs none of NVIDIA's.
find_package(CLI11 2.1 REQUIRED)
add_executable(lockstep-run main.cc process.cc supervisor.cc ../control/socket.cc)
add_executable(lockstep::lockstep-run ALIAS lockstep-run)
target_link_libraries(lockstep-run PRIVATE lockstep_headers CLI11::CLI11)
lockstep_unite(lockstep-run)
# Optimising CLI11 would take longer than all its runs.
target_compile_options(lockstep-run PRIVATE -O0)
