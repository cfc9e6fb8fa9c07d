# One suite, compiled once, for three targets: the CPU backend, the emulated CUDA backend and a GPU.
option(LOCKSTEP_CHECKED_EMULATOR "Also run the suite with every load and store of the kernels checked" OFF)
set(LOCKSTEP_SANITIZE "" CACHE STRING "Build the library with sanitizers: address (with UBSan) or thread")
set(LOCKSTEP_TEST_FILES "." CACHE STRING "Build only the test files whose paths match this regular expression")
find_package(GTest REQUIRED)

set(test_sources)
foreach(folder IN ITEMS kernels core nn optim amp dist data training hub integration)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*_test.cc)
  list(APPEND test_sources ${sources})
endforeach()
list(FILTER test_sources INCLUDE REGEX "${LOCKSTEP_TEST_FILES}|/coverage_")
set(emulated_test_sources ${test_sources})
list(FILTER emulated_test_sources INCLUDE REGEX "_emulated_test\\.cc$")
list(FILTER test_sources EXCLUDE REGEX "_emulated_test\\.cc$")
file(GLOB support_sources CONFIGURE_DEPENDS support/*.cc)

add_library(lockstep_test_objects OBJECT main.cc ${support_sources} ${test_sources})
target_link_libraries(lockstep_test_objects
                      PUBLIC lockstep_headers GTest::gtest nlohmann_json::nlohmann_json ZLIB::ZLIB)
if(TARGET GTest::gmock)
  target_link_libraries(lockstep_test_objects PUBLIC GTest::gmock)
endif()
target_include_directories(lockstep_test_objects PUBLIC
                           ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/samples ${PROJECT_SOURCE_DIR}/bench)
lockstep_unite(lockstep_test_objects)
target_compile_definitions(lockstep_test_objects PUBLIC LOCKSTEP_TEST_DIR="${CMAKE_CURRENT_SOURCE_DIR}"
                           LOCKSTEP_WITH_IMAGE_DECODERS=${has_image_decoders})
# Optimising the tests would take longer than running them.
target_compile_options(lockstep_test_objects PUBLIC -O0)

add_executable(lockstep_tests)
target_link_libraries(lockstep_tests PRIVATE lockstep_test_objects lockstep::lockstep)
add_test(NAME cpu COMMAND lockstep_tests --device=cpu)
add_test(NAME gpu COMMAND lockstep_tests --device=cuda)
set_tests_properties(gpu PROPERTIES SKIP_RETURN_CODE 77)

# In `cpu`, which library computes a product depends on the machine. These run the products' tests on each.
set(product_tests --device=cpu --gtest_filter=Matmul.*:Linear.*:*Attention*:Convolution.*:ChannelsLast.*)
add_test(NAME eigen COMMAND lockstep_tests ${product_tests})
set_tests_properties(eigen PROPERTIES ENVIRONMENT LOCKSTEP_ONEDNN=never)
find_library(ONEDNN_LIBRARY NAMES libdnnl.so.3 libdnnl.so.2)
if(LOCKSTEP_ONEDNN AND ONEDNN_LIBRARY)
  add_test(NAME onednn COMMAND lockstep_tests ${product_tests})
  set_tests_properties(onednn PROPERTIES ENVIRONMENT LOCKSTEP_ONEDNN=always)
endif()

if(LOCKSTEP_WITH_CUDA AND LOCKSTEP_EMULATOR)
  add_subdirectory(emulator)
  add_library(lockstep_emulated_test_objects OBJECT ${emulated_test_sources})
  target_link_libraries(lockstep_emulated_test_objects PRIVATE lockstep_test_objects lockstep_emulator)
  lockstep_unite(lockstep_emulated_test_objects)
  list(GET CMAKE_CUDA_ARCHITECTURES 0 architecture)
  target_compile_definitions(lockstep_emulated_test_objects PRIVATE LOCKSTEP_FIRST_CUDA_ARCHITECTURE="${architecture}")

  # Makes the library lockstep_<variant> and the program lockstep_tests_<variant>. Takes CHECKED.
  function(lockstep_add_emulated variant)
    set(kernels lockstep_${variant}_kernels)
    lockstep_emulate_kernels(${kernels} ${ARGN} SOURCES ${LOCKSTEP_CUDA_KERNEL_SOURCES})
    target_link_libraries(${kernels} PRIVATE lockstep_headers)
    target_compile_options(${kernels} PRIVATE -O1)
    lockstep_add_library(lockstep_${variant})
    target_link_libraries(lockstep_${variant} PUBLIC ${kernels})
    add_executable(lockstep_tests_${variant})
    target_link_libraries(lockstep_tests_${variant}
                          PRIVATE lockstep_test_objects lockstep_emulated_test_objects lockstep_${variant})
  endfunction()

  # Bounds are known per cudaMalloc block, so every tensor needs a block of its own.
  # The further arguments are orders for the threads of a block.
  function(lockstep_test_with_checks name program)
    foreach(order IN LISTS ARGN)
      add_test(NAME ${name}.${order} COMMAND ${program} --device=cuda)
      set_tests_properties(${name}.${order} PROPERTIES ENVIRONMENT
        "LOCKSTEP_NO_MEMORY_CACHE=1;LOCKSTEP_EMULATOR_STREAMS=newest;LOCKSTEP_EMULATOR_ORDER=${order}")
    endforeach()
  endfunction()

  lockstep_add_emulated(emulated)
  add_test(NAME emulated COMMAND lockstep_tests_emulated --device=cuda)
  if(LOCKSTEP_CHECKED_EMULATOR)
    lockstep_add_emulated(checked CHECKED)
    lockstep_test_with_checks(checked lockstep_tests_checked forward shuffled)
  endif()
endif()

if(LOCKSTEP_SANITIZE)
  include(Sanitizers.cmake)
endif()

file(GLOB program_tests CONFIGURE_DEPENDS */*.cmake)
foreach(file IN LISTS program_tests)
  include(${file})
endforeach()
