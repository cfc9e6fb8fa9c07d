# LOCKSTEP_SANITIZE: instruments the library, and adds the tests called sanitized.*.
if(LOCKSTEP_SANITIZE STREQUAL "address")
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  # The tests' own code is left as it is, so that ccache need not compile it again.
  set(instrumented lockstep_host lockstep_hub_objects lockstep_cpu lockstep_cuda_host lockstep_emulator_code
                   lockstep_emulated_kernels)
  set(program lockstep_tests)
  if(TARGET lockstep_tests_emulated)
    set(program lockstep_tests_emulated)
    target_link_options(lockstep_emulator INTERFACE ${sanitizers})
    lockstep_test_with_checks(sanitized ${program} shuffled)
  endif()
  target_compile_options(lockstep_cpu PRIVATE -O1)
  add_test(NAME sanitized.cpu COMMAND ${program} --device=cpu)
  # One test asks for more memory than there is.
  set_tests_properties(sanitized.cpu PROPERTIES ENVIRONMENT
    "LOCKSTEP_NO_MEMORY_CACHE=1;ASAN_OPTIONS=allocator_may_return_null=1")
elseif(LOCKSTEP_SANITIZE STREQUAL "thread")
  set(sanitizers -fsanitize=thread)
  set(instrumented lockstep_host lockstep_test_objects)
  # That one test counts threads, and ThreadSanitizer adds its own.
  add_test(NAME sanitized.threads COMMAND lockstep_tests --device=cpu --gtest_filter=-*WithoutATraceInTheProcess)
  # ThreadSanitizer cannot see how OpenMP's threads synchronise.
  set_tests_properties(sanitized.threads PROPERTIES ENVIRONMENT
    "OMP_NUM_THREADS=1;TSAN_OPTIONS=halt_on_error=1")
else()
  message(FATAL_ERROR "LOCKSTEP_SANITIZE must be address or thread, not '${LOCKSTEP_SANITIZE}'")
endif()

foreach(target IN LISTS instrumented)
  if(TARGET ${target})
    target_compile_options(${target} PRIVATE ${sanitizers} -g1)
  endif()
endforeach()
target_compile_options(lockstep_host PRIVATE -O0)
target_compile_options(lockstep_hub_objects PRIVATE -O0)
target_link_options(lockstep INTERFACE ${sanitizers})
