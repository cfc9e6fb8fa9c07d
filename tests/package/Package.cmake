add_test(NAME package.installed
         COMMAND bash ${CMAKE_CURRENT_LIST_DIR}/package_test.sh installed ${PROJECT_BINARY_DIR}
                 ${has_image_decoders})
set(cuda_compiler NOTFOUND)
if(LOCKSTEP_WITH_CUDA)
  set(cuda_compiler ${CMAKE_CUDA_COMPILER})
endif()
add_test(NAME package.own_kernel
         COMMAND bash ${CMAKE_CURRENT_LIST_DIR}/package_test.sh own_kernel ${PROJECT_BINARY_DIR}
                 -DCMAKE_CUDA_COMPILER=${cuda_compiler} "-DCMAKE_CUDA_ARCHITECTURES=${CMAKE_CUDA_ARCHITECTURES}")
# This target only lets the linters see the outside projects' programs.
file(GLOB own_kernel ${PROJECT_SOURCE_DIR}/samples/projects/own_kernel/*.cc)
add_library(lockstep_outside_program OBJECT EXCLUDE_FROM_ALL ${CMAKE_CURRENT_LIST_DIR}/train.cc
            ${CMAKE_CURRENT_LIST_DIR}/pretrained.cc ${own_kernel})
target_link_libraries(lockstep_outside_program PRIVATE lockstep_headers)
