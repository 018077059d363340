# Builds the core library and its Python module; setup.py drives this. With PDC_TESTS it builds
# the core's own tests instead of the module. The shim in csrc/paddle is compiled by ops/loader.py.
cmake_minimum_required(VERSION 3.18)
project(paddle_collective CXX)

option(PDC_TESTS "Build the core's tests" OFF)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 9)
  message(FATAL_ERROR "g++ ${CMAKE_CXX_COMPILER_VERSION} is too old. Set CXX to g++ 9 or later.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
# Each target as one file: most of the time would go into headers, and calls inline across files.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(WARNINGS -Wall -Wextra -Woverloaded-virtual)
# Only in our own checks: a user's compiler may know a warning that ours does not.
if(PDC_TESTS OR "$ENV{PDC_WERROR}" STREQUAL "1")
  list(APPEND WARNINGS -Werror)
endif()
find_package(Threads REQUIRED)
find_package(OpenSSL 1.1 COMPONENTS Crypto)
if(NOT OPENSSL_FOUND)
  message(FATAL_ERROR "OpenSSL 1.1 or later was not found. Install its headers: `apt install "
                      "libssl-dev` or `dnf install openssl-devel`. Or set OPENSSL_ROOT_DIR.")
endif()

file(GLOB_RECURSE CORE_SOURCES CONFIGURE_DEPENDS csrc/core/*.cc)
add_library(paddle_collective_core SHARED ${CORE_SOURCES})
target_include_directories(paddle_collective_core PUBLIC csrc)
# No fused multiply-add: every kernel must round alike on every processor.
target_compile_options(paddle_collective_core PRIVATE ${WARNINGS} -ffp-contract=off)
# Nothing reads errno or the floating-point flags, and keeping them stops loops from vectorising.
target_compile_options(paddle_collective_core PRIVATE -fno-math-errno -fno-trapping-math)
target_link_libraries(paddle_collective_core PUBLIC Threads::Threads PRIVATE OpenSSL::Crypto)

if(PDC_TESTS)
  file(GLOB TEST_SOURCES CONFIGURE_DEPENDS tests/core/*.cc)
  add_executable(core_tests ${TEST_SOURCES})
  target_compile_options(core_tests PRIVATE ${WARNINGS})
  target_link_libraries(core_tests PRIVATE paddle_collective_core)

  # csrc/cuda on the host. `make gpu-test` builds the same tests with nvcc.
  file(GLOB CUDA_TESTS CONFIGURE_DEPENDS tests/cuda/*.cc tests/cuda/simulator/*.cc)
  set_source_files_properties(csrc/cuda/all.cu PROPERTIES LANGUAGE CXX)
  add_executable(cuda_tests EXCLUDE_FROM_ALL csrc/cuda/all.cu ${CUDA_TESTS} tests/core/main.cc)
  target_include_directories(cuda_tests PRIVATE tests/cuda/simulator)
  target_compile_options(cuda_tests PRIVATE ${WARNINGS} -Wno-unknown-pragmas -ffp-contract=off)
  target_link_libraries(cuda_tests PRIVATE paddle_collective_core)
else()
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB MODULE_SOURCES CONFIGURE_DEPENDS csrc/python/*.cc)
  nanobind_add_module(_core NB_SUPPRESS_WARNINGS NOMINSIZE ${MODULE_SOURCES})
  target_compile_options(_core PRIVATE ${WARNINGS})
  target_link_libraries(_core PRIVATE paddle_collective_core)
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN")
  # For an OpenSSL outside the system's folders.
  set_target_properties(paddle_collective_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  nanobind_add_stub(_core_stub MODULE _core OUTPUT _core.pyi DEPENDS _core
                    PYTHON_PATH $<TARGET_FILE_DIR:_core>)
  install(TARGETS _core paddle_collective_core LIBRARY DESTINATION .)
  install(FILES ${CMAKE_BINARY_DIR}/_core.pyi DESTINATION .)
endif()
