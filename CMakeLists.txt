cmake_minimum_required(VERSION 3.25)
set(CMAKE_OSX_DEPLOYMENT_TARGET 14.0 CACHE STRING "The oldest macOS that MLX runs on")
project(mlx_lattice LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)

function(ask_python variable code)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "${code}"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(nanobind_ROOT "import nanobind; print(nanobind.cmake_dir())")
# MLX is not imported, because a manylinux image is too old to load it.
ask_python(MLX_ROOT
  "import importlib.util, os; print(os.path.dirname(importlib.util.find_spec('mlx.core').origin))")
ask_python(mlx_version "import importlib.metadata; print(importlib.metadata.version('mlx'))")
find_package(nanobind CONFIG REQUIRED)
find_package(MLX CONFIG REQUIRED)

add_subdirectory(native)

nanobind_add_module(_geometry STABLE_ABI NB_STATIC NOMINSIZE NOSTRIP NB_DOMAIN mlx_lattice
  native/bind/geometry.cpp native/bind/points.cpp)
target_link_libraries(_geometry PRIVATE lattice_geometry)

nanobind_add_module(_kernels STABLE_ABI NB_STATIC NOMINSIZE NOSTRIP NB_DOMAIN mlx_lattice
  native/bind/kernels_module.cpp native/bind/kernels.cpp native/bind/primitive.cpp
  native/bind/attention.cpp native/bind/events.cpp native/bind/rowwise.cpp native/bind/replay.cpp)
target_link_libraries(_kernels PRIVATE lattice_kernels mlx)

# nanobind's headers use stderr, which neither libc++ nor Python's stable ABI brings in for them.
foreach(module _geometry _kernels)
  target_compile_options(${module} PRIVATE "SHELL:-include cstdio")
endforeach()

# libmlx lies in the sibling package, wherever the two are installed.
if(APPLE)
  set_target_properties(_kernels PROPERTIES INSTALL_RPATH "@loader_path/../mlx/lib")
else()
  set_target_properties(_kernels PROPERTIES INSTALL_RPATH "$ORIGIN/../mlx/lib")
endif()

# Read before the kernels are loaded: loading them against another MLX could crash.
file(WRITE ${CMAKE_BINARY_DIR}/_build.py "MLX_VERSION = \"${mlx_version}\"\n")
install(TARGETS _geometry _kernels LIBRARY DESTINATION mlx_lattice)
install(FILES ${CMAKE_BINARY_DIR}/_build.py DESTINATION mlx_lattice)
