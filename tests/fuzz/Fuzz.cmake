# scripts/fuzz builds the fuzzer with clang. Compiling it here keeps it in step with the readers, and linted.
add_library(lockstep_fuzz_targets OBJECT ${CMAKE_CURRENT_LIST_DIR}/readers.cc)
target_link_libraries(lockstep_fuzz_targets PRIVATE lockstep_headers nlohmann_json::nlohmann_json ZLIB::ZLIB)
target_compile_options(lockstep_fuzz_targets PRIVATE -O0)
