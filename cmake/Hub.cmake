# The optional library `lockstep::hub`. The samples need it, and otherwise it is built if its packages are found.
include(${CMAKE_CURRENT_LIST_DIR}/HubLibraries.cmake)
lockstep_find_hub_libraries(lacking)
if(lacking AND LOCKSTEP_TESTS)
  message(FATAL_ERROR "${lacking}")
elseif(lacking)
  message(STATUS "Lockstep: leaving out lockstep::hub. ${lacking}")
  return()
endif()

# The objects are not tied to a backend, so that the tests can also link them to the emulated one.
file(GLOB_RECURSE hub_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} hub/*.cc)
add_library(lockstep_hub_objects OBJECT EXCLUDE_FROM_ALL ${hub_sources})
target_link_libraries(lockstep_hub_objects
                      PRIVATE lockstep_headers nlohmann_json::nlohmann_json lockstep::pcre2-8 lockstep::utf8proc)
lockstep_unite(lockstep_hub_objects)
target_compile_options(lockstep_hub_objects PRIVATE $<$<CONFIG:Release,>:-O2>)

add_library(lockstep_hub STATIC $<TARGET_OBJECTS:lockstep_hub_objects>)
add_library(lockstep::hub ALIAS lockstep_hub)
set_target_properties(lockstep_hub PROPERTIES EXPORT_NAME hub)
target_link_libraries(lockstep_hub PUBLIC lockstep::lockstep PRIVATE lockstep::pcre2-8 lockstep::utf8proc)
if(NOT PROJECT_IS_TOP_LEVEL)
  set_target_properties(lockstep_hub PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
