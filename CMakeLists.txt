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
