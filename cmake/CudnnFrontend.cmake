# Finds the headers of cudnn-frontend, without which attention on a GPU runs in blocks, and sets
# LOCKSTEP_WITH_CUDNN_FRONTEND. Only version 1.18 will do: later ones need NVRTC to compile and to link.
function(lockstep_is_usable_frontend result folder)
  set(version)
  if(EXISTS ${folder}/cudnn_frontend_version.h)
    file(STRINGS ${folder}/cudnn_frontend_version.h version REGEX "define CUDNN_FRONTEND_M..OR_VERSION")
  endif()
  if(NOT version MATCHES "MAJOR_VERSION 1;.*MINOR_VERSION 18$")
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

if(NOT CUDNN_FRONTEND_INCLUDE_DIR)
  # The wheel has them in include/, beside its package.
  execute_process(
    COMMAND python3 -c "import importlib.metadata as m; print(m.distribution('nvidia-cudnn-frontend').locate_file(''), end='')"
    OUTPUT_VARIABLE pip_folder ERROR_QUIET)
  find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h VALIDATOR lockstep_is_usable_frontend
            HINTS ${CUDNN_FRONTEND_ROOT} ENV CUDNN_FRONTEND_ROOT ${CUDAToolkit_INCLUDE_DIRS} PATHS ${pip_folder}
            PATH_SUFFIXES include)
endif()

if(CUDNN_FRONTEND_INCLUDE_DIR)
  set(LOCKSTEP_WITH_CUDNN_FRONTEND ON)
  message(STATUS "Lockstep: found cudnn-frontend in ${CUDNN_FRONTEND_INCLUDE_DIR}")
else()
  set(LOCKSTEP_WITH_CUDNN_FRONTEND OFF)
  message(STATUS "Lockstep: attention on a GPU will be slower, because cudnn-frontend 1.18 was not found "
                 "(set CUDNN_FRONTEND_ROOT, or pip install nvidia-cudnn-frontend==1.18.0)")
endif()
