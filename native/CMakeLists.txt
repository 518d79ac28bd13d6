cmake_minimum_required(VERSION 3.18)
project(jaxonehot LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# XLA's headers come with jaxlib. A library runs on that jaxlib and on later ones.
if(NOT XLA_INCLUDE_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0] + '/include')"
    OUTPUT_VARIABLE XLA_INCLUDE_DIR
    OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()

add_library(jaxonehot MODULE grouping.cc library.cc pool.cc rows.cc update.cc)
target_include_directories(jaxonehot SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
target_compile_options(jaxonehot PRIVATE -Wall -Wextra)
set_target_properties(jaxonehot PROPERTIES SUFFIX ".so")

# Compiles the inner loops for one instruction set, whose flags follow the two names.
function(add_loops symbol name)
  add_library(${symbol} OBJECT vector/loops.cc)
  target_compile_definitions(${symbol} PRIVATE JAXONEHOT_LOOPS=${symbol} JAXONEHOT_LOOPS_NAME="${name}")
  # With no fused multiply-adds, every instruction set rounds alike. The rest lets loops vectorise.
  target_compile_options(${symbol} PRIVATE
    -Wall -Wextra -ffp-contract=off -fopenmp-simd -fno-math-errno -fno-trapping-math ${ARGN})
  target_link_libraries(jaxonehot PRIVATE ${symbol})
endfunction()

add_loops(kPortableLoops "portable")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  target_compile_definitions(jaxonehot PRIVATE JAXONEHOT_X86)
  add_loops(kAvx2Loops "AVX2" -mavx2)
  add_loops(kAvx512Loops "AVX-512" -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
endif()

install(TARGETS jaxonehot LIBRARY DESTINATION jaxonehot/_kernels/native)
