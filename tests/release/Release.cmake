# Holds each release still. A release is a folder here: each of its .cc files is a program, and each test_*
# function in its cases.sh is a test. docs/testing.md says how to add one.
file(GLOB release_cases CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*/cases.sh)
foreach(cases_file IN LISTS release_cases)
  cmake_path(GET cases_file PARENT_PATH release_folder)
  cmake_path(GET release_folder FILENAME release)

  file(GLOB release_sources CONFIGURE_DEPENDS ${release_folder}/*.cc)
  foreach(source IN LISTS release_sources)
    cmake_path(GET source STEM name)
    # Only the program called pretrained gets the hub, so the others show that they link without it. A build
    # that has tests always has the hub.
    set(library lockstep::lockstep)
    if(name STREQUAL "pretrained")
      set(library lockstep::hub)
    endif()
    add_executable(release-${release}-${name} ${source})
    target_link_libraries(release-${release}-${name} PRIVATE ${library})
    target_compile_options(release-${release}-${name} PRIVATE -O0)
  endforeach()

  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${cases_file})
  file(STRINGS ${cases_file} cases REGEX "^test_[a-z0-9_]+\\(\\)")
  list(TRANSFORM cases REPLACE "^test_([a-z0-9_]+).*" "\\1")
  if(NOT has_image_decoders)
    list(FILTER cases EXCLUDE REGEX "^image_")
  endif()
  if(PROJECT_IS_TOP_LEVEL)  # No other build installs.
    list(APPEND cases headers_are_installed)
  endif()
  foreach(case IN LISTS cases ITEMS folder_is_unchanged)
    add_test(NAME release.${release}.${case}
             COMMAND bash ${CMAKE_CURRENT_LIST_DIR}/release_test.sh $<TARGET_FILE_DIR:lockstep-run> ${release} ${case})
    set_tests_properties(release.${release}.${case} PROPERTIES TIMEOUT 300)
  endforeach()
endforeach()

# `public_headers` is the list that cmake/Install.cmake installs.
list(JOIN public_headers "\n" installed_headers)
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/installed_headers.txt CONTENT "${installed_headers}\n")
