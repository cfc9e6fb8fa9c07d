# Compiles the C++ examples of the README and the docs, and runs those that are whole programs.
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
set(extract ${CMAKE_CURRENT_LIST_DIR}/extract_examples.sh)

# NAME is a program's, or "fragments".
function(lockstep_extract_example name)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/docs_${name}.cxx)
  add_custom_command(OUTPUT ${source} COMMAND bash ${extract} ${name} ${source} ${pages} DEPENDS ${extract} ${pages}
                     COMMENT "Extracting the docs' ${name}")
  set(example_source ${source} PARENT_SCOPE)
endfunction()

lockstep_extract_example(fragments)
add_library(docs_fragments OBJECT ${example_source})
target_link_libraries(docs_fragments PRIVATE lockstep_headers)
target_include_directories(docs_fragments PRIVATE ${CMAKE_CURRENT_LIST_DIR} ${PROJECT_SOURCE_DIR}/samples)
target_compile_options(docs_fragments PRIVATE -O0 -Wno-unused-variable)

foreach(name IN ITEMS readme gpt)
  lockstep_extract_example(${name})
  add_executable(docs_${name} ${example_source})
  target_link_libraries(docs_${name} PRIVATE lockstep::lockstep)
  target_compile_options(docs_${name} PRIVATE -O0)
endforeach()

foreach(case IN ITEMS readme_learns gpt_learns_and_resumes_on_two_ranks quotes_the_source_as_it_is links_lead_somewhere
                      installed_links_lead_somewhere)
  add_test(NAME docs.${case}
           COMMAND bash ${CMAKE_CURRENT_LIST_DIR}/docs_test.sh $<TARGET_FILE_DIR:docs_gpt> ${case})
  set_tests_properties(docs.${case} PROPERTIES TIMEOUT 300)
endforeach()
