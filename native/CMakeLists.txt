# The MLX-free core. Configured on its own (cmake -S native) it also builds its checks, which is how
# it is cross-compiled and run under sanitizers.
cmake_minimum_required(VERSION 3.25)
project(lattice_core LANGUAGES CXX)

find_package(Threads REQUIRED)

add_library(lattice_options INTERFACE)
target_compile_features(lattice_options INTERFACE cxx_std_20)
target_include_directories(lattice_options INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_options(lattice_options INTERFACE -fno-trapping-math -fno-math-errno -Wno-psabi)

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_library(lattice_geometry STATIC
  runtime/pool.cpp runtime/memory.cpp runtime/interrupt.cpp
  geometry/tables.cpp geometry/nearest.cpp geometry/plans.cpp geometry/streams.cpp
  geometry/curves.cpp geometry/points.cpp geometry/boxes.cpp geometry/matching.cpp
  geometry/octree.cpp geometry/heights.cpp geometry/surfaces.cpp geometry/terrain.cpp)
# A box's distance bounds its points' only if both are rounded alike.
target_compile_options(lattice_geometry PRIVATE -ffp-contract=off)
# Whoever links this one supplies the thread pool.
add_library(lattice_kernels STATIC kernels/choose.cpp runtime/memory.cpp)
foreach(library lattice_geometry lattice_kernels)
  target_link_libraries(${library} PUBLIC lattice_options Threads::Threads)
  target_compile_options(${library} PRIVATE -Wall -Wextra)
endforeach()

# One copy of the kernels: its name, floats per register, registers across a GEMM tile, its flags.
function(add_kernel_set owner name lanes tile_vectors)
  add_library(kernels_${name} OBJECT kernels/set.cpp)
  target_link_libraries(kernels_${name} PRIVATE lattice_options)
  target_compile_definitions(kernels_${name} PRIVATE
    LATTICE_ISA=${name} LATTICE_LANES=${lanes} LATTICE_TILE_VECTORS=${tile_vectors})
  target_compile_options(kernels_${name} PRIVATE
    -Wall -Wextra -ffp-contract=fast $<$<CONFIG:Release>:-O2> -ftree-vectorize ${ARGN})
  target_sources(${owner} PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()

add_kernel_set(lattice_kernels baseline 4 2)
if(processor MATCHES "x86_64|AMD64")
  add_kernel_set(lattice_kernels avx2 8 2 -mavx2 -mfma -mf16c)
  add_kernel_set(lattice_kernels avx512 16 4
    -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mf16c)
  # GCC 12 reports these hundreds of times, from its own AVX-512 header.
  target_compile_options(kernels_avx512 PRIVATE
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
elseif(processor MATCHES "aarch64|arm64")
  add_kernel_set(lattice_kernels neon 4 4)
endif()

if(PROJECT_IS_TOP_LEVEL)
  add_executable(check check/main.cpp check/kernels.cpp check/transformer.cpp
    check/geometry.cpp check/octree.cpp check/features.cpp check/pool.cpp)
  target_link_libraries(check PRIVATE lattice_kernels lattice_geometry)
  # AVX-512's vector and tile shapes in ordinary instructions, so that any CPU can check them.
  option(LATTICE_CHECK_WIDE "Also check the 16-lane tiles" OFF)
  if(LATTICE_CHECK_WIDE)
    add_kernel_set(check wide 16 4)
    target_compile_definitions(check PRIVATE LATTICE_CHECK_WIDE)
  endif()
endif()
