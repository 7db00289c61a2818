cmake_minimum_required(VERSION 3.18)
project(localmla LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Python 3.11 COMPONENTS Interpreter Development.Module REQUIRED)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(NATIVE localmla/engine/kernels/cpu/native)
file(GLOB SOURCES CONFIGURE_DEPENDS ${NATIVE}/*.cpp)
nanobind_add_module(_native NOMINSIZE ${SOURCES})
target_compile_options(_native PRIVATE -Wall)
target_link_libraries(_native PRIVATE Threads::Threads)

# Only the leaves get flags beyond the baseline, and the module picks among them at run time.
function(add_leaves name)
  add_library(${name} OBJECT
    ${NATIVE}/leaves/table.cpp ${NATIVE}/leaves/blocks.cpp ${NATIVE}/leaves/gating.cpp)
  target_compile_definitions(${name} PRIVATE
    LEAVES=${name} BLOCK_LEAVES=${name}_blocks GATING_LEAVES=${name}_gating)
  target_compile_options(${name} PRIVATE
    -Wall -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -fvisibility=hidden ${ARGN}
    -Wno-psabi)  # vectors wider than the processor's pass only between inlined functions
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_leaves(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c -mtune=skylake)  # the generic tuning splits unaligned loads
  add_leaves(avx2 ${AVX2})
  add_leaves(avx_vnni ${AVX2} -mavxvnni)
  add_leaves(avx512_vnni ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  add_leaves(neon_dot -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION localmla/engine/kernels/cpu)
