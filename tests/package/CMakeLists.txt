# A user's project. It takes Lockstep from LOCKSTEP_URL if that is set, and else from an installed package.
cmake_minimum_required(VERSION 3.25)
project(outside LANGUAGES CXX)

if(LOCKSTEP_URL)
  include(FetchContent)
  FetchContent_Declare(lockstep GIT_REPOSITORY ${LOCKSTEP_URL} GIT_TAG ${LOCKSTEP_TAG})
  FetchContent_MakeAvailable(lockstep)
else()
  find_package(lockstep 0.1 REQUIRED)
endif()

add_executable(train train.cc)
target_link_libraries(train PRIVATE lockstep::lockstep)
target_compile_options(train PRIVATE -Wall -Wextra -Wpedantic -Werror)

enable_testing()
add_test(NAME two_ranks COMMAND lockstep::lockstep-run -n 2 -- $<TARGET_FILE:train>)
set_tests_properties(two_ranks PROPERTIES PASS_REGULAR_EXPRESSION "2 ranks learnt the slope 3.00")

# Only this program needs the packages of lockstep::hub and of read_image.
if(WITH_HUB)
  add_executable(pretrained pretrained.cc)
  target_link_libraries(pretrained PRIVATE lockstep::hub)
  add_test(NAME pretrained COMMAND pretrained)
endif()
