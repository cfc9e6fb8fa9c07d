# For the build and for the installed package. Defines lockstep::pcre2-8 and lockstep::utf8proc, whose own CMake
# files Debian leaves out, and sets the variable named `result` to a message if one is missing.
function(lockstep_find_hub_libraries result)
  set(${result} "" PARENT_SCOPE)
  foreach(name IN ITEMS pcre2-8 utf8proc)
    string(REPLACE "-8" "" project ${name})
    find_path(LOCKSTEP_${project}_INCLUDE_DIR ${project}.h)
    find_library(LOCKSTEP_${project}_LIBRARY ${name})
    if(NOT LOCKSTEP_${project}_INCLUDE_DIR OR NOT LOCKSTEP_${project}_LIBRARY)
      set(${result} "lockstep::hub needs ${project}; on Debian, install lib${project}-dev." PARENT_SCOPE)
    elseif(NOT TARGET lockstep::${name})
      add_library(lockstep::${name} UNKNOWN IMPORTED GLOBAL)
      set_target_properties(lockstep::${name} PROPERTIES IMPORTED_LOCATION ${LOCKSTEP_${project}_LIBRARY}
                            INTERFACE_INCLUDE_DIRECTORIES ${LOCKSTEP_${project}_INCLUDE_DIR})
    endif()
  endforeach()
endfunction()
