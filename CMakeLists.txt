cmake_minimum_required(VERSION 3.22)
project(burnish LANGUAGES C)

option(BURNISH_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(BURNISH_TESTS "Build the C tests and the example" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_FLAGS_RELEASE "-O2")
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions(_GNU_SOURCE)
# Models' integers wrap. Contraction is off so that a result does not depend on what the compiler chose to fuse.
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers -fwrapv -fno-math-errno -ffp-contract=off)
if(BURNISH_SANITIZE)
  add_compile_options(-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()

# Links a dependency statically, or says which Debian package has it.
function(burnish_dependency name header package)
  find_library(${name}_LIBRARY lib${name}.a)
  find_path(${name}_INCLUDE ${header})
  if(NOT ${name}_LIBRARY OR NOT ${name}_INCLUDE)
    message(FATAL_ERROR "Burnish needs lib${name}.a and ${header}. On Debian or Ubuntu: apt-get install ${package}")
  endif()
  target_include_directories(burnish_core SYSTEM PUBLIC ${${name}_INCLUDE})
  target_link_libraries(burnish_core PUBLIC ${${name}_LIBRARY})
endfunction()

file(GLOB core_sources CONFIGURE_DEPENDS src/base/*.c src/ir/*.c src/ops/*.c src/onnx/*.c src/passes/*.c
     src/backend/*.c src/engine/*.c)
add_library(burnish_core STATIC ${core_sources})
target_include_directories(burnish_core PUBLIC include src)
find_package(Threads REQUIRED)
target_link_libraries(burnish_core PUBLIC Threads::Threads m ${CMAKE_DL_LIBS})
burnish_dependency(protobuf-nanopb pb_decode.h libnanopb-dev)
burnish_dependency(json-c json-c/json.h libjson-c-dev)
burnish_dependency(xxhash xxhash.h libxxhash-dev)

# Each back end adds its sources to burnish_core.
include(src/cpu/sources.cmake OPTIONAL)
include(src/cuda/sources.cmake OPTIONAL)

# ---- What users get. The library, the command and the Python extension lie as they do in the wheel.

option(BURNISH_PYTHON "Build the Python extension" OFF)
set(BURNISH_OUTPUT ${CMAKE_BINARY_DIR} CACHE PATH "The folder for lib/, bin/ and the Python extension")
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)

file(CONFIGURE OUTPUT exports.map CONTENT "{ global: burnish_*; local: *; };\n")
file(CONFIGURE OUTPUT library.c CONTENT "#include \"burnish.h\"\n")
add_library(burnish SHARED ${CMAKE_BINARY_DIR}/library.c)
target_include_directories(burnish PUBLIC include)
target_link_libraries(burnish PRIVATE -Wl,--push-state,--whole-archive burnish_core -Wl,--pop-state)
target_link_options(burnish PRIVATE -Wl,--version-script=${CMAKE_BINARY_DIR}/exports.map)
set_target_properties(burnish PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${BURNISH_OUTPUT}/lib)

# The library comes first, so that the archive supplies only the parts of src/base that the command uses.
file(GLOB command_sources CONFIGURE_DEPENDS src/cli/*.c)
add_executable(burnish_command ${command_sources})
target_link_libraries(burnish_command PRIVATE burnish burnish_core)
set_target_properties(burnish_command PROPERTIES OUTPUT_NAME burnish RUNTIME_OUTPUT_DIRECTORY ${BURNISH_OUTPUT}/bin
                      INSTALL_RPATH "$ORIGIN/../lib")

install(TARGETS burnish burnish_command LIBRARY DESTINATION lib RUNTIME DESTINATION bin)
install(FILES include/burnish.h DESTINATION include)

if(BURNISH_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_path(dlpack_INCLUDE dlpack/dlpack.h)
  if(NOT dlpack_INCLUDE)
    message(FATAL_ERROR "Burnish needs dlpack/dlpack.h. On Debian or Ubuntu: apt-get install libdlpack-dev")
  endif()
  file(GLOB binding_sources CONFIGURE_DEPENDS python/binding/*.c)
  add_library(_core MODULE ${binding_sources})
  target_compile_definitions(_core PRIVATE Py_LIMITED_API=0x030A0000)
  target_include_directories(_core SYSTEM PRIVATE ${dlpack_INCLUDE})
  target_link_libraries(_core PRIVATE burnish Python::Module)
  set_target_properties(_core PROPERTIES PREFIX "" SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${BURNISH_OUTPUT}
                        INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS _core DESTINATION .)
endif()

if(BURNISH_TESTS)
  enable_testing()
  find_package(cmocka REQUIRED)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/c/test_*.c)
  foreach(source ${test_sources})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE burnish_core cmocka)
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES ENVIRONMENT BURNISH_CACHE_DIR=${CMAKE_BINARY_DIR}/cache)
  endforeach()
  target_link_options(test_engine PRIVATE -Wl,--wrap=calloc,--wrap=posix_memalign)
  add_executable(run_engine examples/run_engine.c)
  target_link_libraries(run_engine PRIVATE burnish)
  set_target_properties(run_engine PROPERTIES INSTALL_RPATH ${BURNISH_OUTPUT}/lib)
endif()
