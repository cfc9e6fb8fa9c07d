# A header sits beside its source but is included as <lockstep/core/tensor.h>, so the build tree links
# each folder under include/lockstep/.
set(include_dir ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${include_dir}/lockstep)
foreach(entry IN LISTS LOCKSTEP_FOLDERS ITEMS lockstep.h hub hub.h)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${entry} ${include_dir}/lockstep/${entry} SYMBOLIC)
endforeach()

set(generated_dir ${PROJECT_BINARY_DIR}/generated)
configure_file(kernels/runtime/config.h.in ${generated_dir}/lockstep/kernels/runtime/config.h)
configure_file(version.h.in ${generated_dir}/lockstep/version.h)
# WandbTracker's script is compiled into the library, so that no file has to be installed or found.
set(wandb_child ${PROJECT_SOURCE_DIR}/training/tracking/wandb_child.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${wandb_child})
file(READ ${wandb_child} wandb_script)
configure_file(training/tracking/wandb_script.h.in ${generated_dir}/lockstep/training/tracking/wandb_script.h @ONLY)

add_library(lockstep_headers INTERFACE)
target_include_directories(lockstep_headers INTERFACE "$<BUILD_INTERFACE:${include_dir};${generated_dir}>")
