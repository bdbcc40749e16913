cmake_minimum_required(VERSION 3.20)
if(CMAKE_HOST_WIN32)
  message(FATAL_ERROR "graphswitch runs on Linux and macOS. On Windows, install it in WSL 2.")
endif()
project(graphswitch LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

set(INSTRUCTION_SETS portable avx2 avx512 avx512_bf16 neon_dot CACHE STRING "Build only these")
option(SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

file(GLOB SOURCES CONFIGURE_DEPENDS eager/cpu/*/*.cpp)

# Each instruction set is a module of its own. In a shared one, the linker could hand a CPU that
# lacks AVX-512 the AVX-512 copy of an inline function.
function(add_instruction_set isa)
  if(NOT isa IN_LIST INSTRUCTION_SETS)
    return()
  endif()
  nanobind_add_module(_${isa} NOMINSIZE ${SOURCES})
  target_include_directories(_${isa} PRIVATE eager/cpu)
  target_compile_definitions(_${isa} PRIVATE MODULE_NAME=_${isa})
  # Without contraction, the source alone decides where a multiply and an add are fused.
  target_compile_options(_${isa} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra ${ARGN})
  if(SANITIZE)
    set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
    # At -O3 the instrumented tiles take many times longer to compile.
    target_compile_options(_${isa} PRIVATE ${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
    target_link_options(_${isa} PRIVATE ${sanitizers})
  endif()
  target_link_libraries(_${isa} PRIVATE ${CMAKE_DL_LIBS})  # but no OpenMP: see eager/cpu/runtime/openmp.h
  install(TARGETS _${isa} LIBRARY DESTINATION graphswitch/eager/cpu)
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 ${AVX2})
  add_instruction_set(avx512 ${AVX512})
  add_instruction_set(avx512_bf16 ${AVX512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_instruction_set(neon_dot -march=armv8.2-a+dotprod)
endif()
