cmake_minimum_required(VERSION 3.20)
project(adapter C)

option(ADAPTER_WERROR "Treat warnings as errors" OFF)
option(ADAPTER_QUICK_BUILD "Only the portable kernels, unoptimised: built in seconds, and slow to run" OFF)
set(ADAPTER_SANITIZE "" CACHE STRING "The value of -fsanitize=, if any")

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_FLAGS_RELEASE "-O2")
include_directories(include backends/cpu)
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -fno-tree-vectorize)
if(CMAKE_C_COMPILER_ID STREQUAL GNU)
  # Unroll short loops, and leave their order alone: sinking sums to their last use spills registers.
  add_compile_options(-fpeel-loops -fno-tree-ter)
endif()
if(CMAKE_C_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  # Each task fills and copies a few structs, and a string instruction takes longer to start than they do to move.
  add_compile_options(-mmemcpy-strategy=vector_loop:512:noalign,libcall:-1:noalign
                      -mmemset-strategy=vector_loop:512:noalign,libcall:-1:noalign)
endif()
if(ADAPTER_WERROR)
  add_compile_options(-Werror)
endif()
if(ADAPTER_SANITIZE)
  add_compile_options(-fsanitize=${ADAPTER_SANITIZE} -fno-sanitize-recover=all -g1)
  add_compile_options(-O1 -w -Dalways_inline=unused) # Checking every inlined copy would take many minutes to compile.
  add_link_options(-fsanitize=${ADAPTER_SANITIZE})
endif()

include(CheckCSourceCompiles) # An assembler from before 2021 builds the rest.
check_c_source_compiles([[int main(void) { __asm__("{vex} vpdpbusd %ymm0, %ymm0, %ymm0; vdpbf16ps %zmm0, %zmm0, %zmm0"); }]]
                        ASSEMBLES_NEWER_PRODUCTS)
if(ASSEMBLES_NEWER_PRODUCTS)
  add_compile_definitions(ASSEMBLES_NEWER_PRODUCTS)
endif()

file(GLOB kernels CONFIGURE_DEPENDS backends/cpu/*.c)
set(common features.c magnitude.c spare.c threads.c)
list(TRANSFORM common PREPEND ${CMAKE_SOURCE_DIR}/backends/cpu/)
list(REMOVE_ITEM kernels ${common})

if(CMAKE_C_COMPILER_ID STREQUAL GNU) # interleave the vectors of these files' long functions
  set_source_files_properties(backends/cpu/chain.c backends/cpu/softmax.c backends/cpu/rnn.c
                              PROPERTIES COMPILE_OPTIONS "-fschedule-insns;-fsched-pressure")
endif()

find_package(Threads REQUIRED)
add_library(kernels SHARED ${common})
set_target_properties(kernels PROPERTIES SUFFIX .so)
target_link_libraries(kernels PRIVATE Threads::Threads m)

# One source per kernel, compiled once per instruction set.
function(add_isa isa)
  add_library(${isa} OBJECT ${kernels})
  target_compile_definitions(${isa} PRIVATE ISA_${isa})
  target_compile_options(${isa} PRIVATE ${ARGN})
  if(NOT isa STREQUAL portable) # Every kernel includes the intrinsics, which are slow to parse.
    target_precompile_headers(${isa} PRIVATE <immintrin.h>)
  endif()
  target_link_libraries(kernels PRIVATE ${isa})
endfunction()

add_isa(portable)
if(ADAPTER_QUICK_BUILD)
  target_compile_options(portable PRIVATE -O0 -w -Dalways_inline=unused) # Forced inlining is slower still at -O0.
  target_compile_options(kernels PRIVATE "-D__builtin_cpu_supports(feature)=0") # So no missing kernel is chosen.
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_isa(avx2 -mavx2 -mfma -mf16c -mpopcnt)
  if(ADAPTER_SANITIZE) # Such a build runs only here.
    file(STRINGS /proc/cpuinfo has_avx512 REGEX avx512vl LIMIT_COUNT 1)
  endif()
  if(has_avx512 OR NOT ADAPTER_SANITIZE)
    add_isa(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mpopcnt)
  endif()
endif()

install(TARGETS kernels LIBRARY DESTINATION adapter/engines/cpu)
install(FILES include/adapter.h DESTINATION adapter/engines/cpu)
install(DIRECTORY backends/cuda/ DESTINATION adapter/engines/cuda/kernels) # compiled on demand, by CuPy
