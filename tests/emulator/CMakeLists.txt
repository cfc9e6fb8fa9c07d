# Runs .cu files and their CUDA, cuBLASLt, cuDNN and NCCL calls on the CPU. See README.md.
find_package(Boost REQUIRED COMPONENTS context)
find_package(Threads REQUIRED)

add_library(lockstep_emulator_code STATIC
  access_checks.cc arena.cc attention.cc capture.cc convolution.cc counting.cc crashes.cc cublaslt.cc cudnn.cc
  cudnn_attention.cc cudnn_engines.cc cudnn_library.cc emulator.cc fibers.cc gemm_problem.cc grid.cc hooks.cc
  launch.cc memory.cc nccl.cc nccl_collective.cc nccl_communicator.cc nccl_exchange.cc operand.cc
  program.cc races.cc report.cc runtime_devices.cc runtime_memory.cc runtime_streams.cc settings.cc streams.cc)
lockstep_unite(lockstep_emulator_code)
cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH include_root)
target_include_directories(lockstep_emulator_code PUBLIC ${include_root})
target_include_directories(lockstep_emulator_code SYSTEM PUBLIC ${LOCKSTEP_NVIDIA_INCLUDE_DIRS})
target_link_libraries(lockstep_emulator_code PUBLIC CUDA::cublasLt CUDA::cudnn
                      PRIVATE lockstep_headers Boost::context Threads::Threads ${CMAKE_DL_LIBS})

# The whole archive, or a vendor library earlier on the link line would supply the calls that it replaces.
add_library(lockstep_emulator INTERFACE)
target_link_libraries(lockstep_emulator INTERFACE "$<LINK_LIBRARY:WHOLE_ARCHIVE,lockstep_emulator_code>")

# lockstep_emulate_kernels(<target> [CHECKED] SOURCES <file.cu>...)
# Makes an object library of .cu files compiled by the host compiler. CHECKED checks every load and store.
function(lockstep_emulate_kernels target)
  cmake_parse_arguments(PARSE_ARGV 1 arg CHECKED "" SOURCES)
  add_library(${target} OBJECT)
  # A wrapper leaves the .cu file's language to nvcc's target, and has a compile command of its own.
  foreach(source IN LISTS arg_SOURCES)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE name)
    string(REPLACE "/" "_" name ${name})
    set(wrapper ${CMAKE_CURRENT_BINARY_DIR}/${target}_sources/${name}.cc)
    file(CONFIGURE OUTPUT ${wrapper} CONTENT "#include \"emulator/shim.h\"\n#include \"@source@\"\n" @ONLY)
    target_sources(${target} PRIVATE ${wrapper})
  endforeach()
  target_link_libraries(${target} PUBLIC lockstep_emulator)
  # Kernels reinterpret arrays as packs, which nvcc allows, and they use its pragmas.
  target_compile_options(${target} PRIVATE -fno-strict-aliasing -Wno-unknown-pragmas)
  if(arg_CHECKED)
    target_compile_definitions(${target} PRIVATE LOCKSTEP_EMULATOR_CHECKED)
    # Not link options: the emulator supplies the functions that these checks call.
    target_compile_options(${target} PRIVATE -fno-sanitize=all -fsanitize=thread,alignment,bounds
                           -fsanitize-recover=alignment,bounds)
  endif()
endfunction()

add_subdirectory(tests)
