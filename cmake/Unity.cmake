# Most of a source file's compile time goes into the standard headers, so a folder's files are compiled as one.
# That halves a build, but they must not give the same name to two private things.
option(LOCKSTEP_UNITY "Compile each folder's sources together; turn it off for quicker rebuilds of one file" ON)

# lockstep_unite(TARGET...) groups the sources that the targets have so far. Call it in their folder.
function(lockstep_unite)
  foreach(target IN LISTS ARGN)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ${LOCKSTEP_UNITY} UNITY_BUILD_MODE GROUP)
    # GCC takes an included source for a header, whose private types could differ between its users.
    target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
    get_target_property(sources ${target} SOURCES)
    foreach(source IN LISTS sources)
      cmake_path(ABSOLUTE_PATH source NORMALIZE)
      cmake_path(GET source PARENT_PATH folder)
      cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
      # The subfolders of tests go with their parent, since each unit pays for GoogleTest's headers again.
      string(REGEX REPLACE "^(tests/[^/]+)/.*" "\\1" folder ${folder})
      string(MAKE_C_IDENTIFIER ${folder} group)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endforeach()
  endforeach()
endfunction()
