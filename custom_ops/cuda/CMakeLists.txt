# The CUDA library, which holds the CPU kernels too, and the tests' emulation of it.
file(GLOB kernel_sources CONFIGURE_DEPENDS *.cu)

if(NOT MSVC)
  add_subdirectory(shim EXCLUDE_FROM_ALL)
endif()
if(ONNXDROP_CUDA STREQUAL "OFF")
  return()
endif()

# Leaves this file: with an error when CUDA was asked for, and otherwise with the CPU library alone.
macro(do_without_cuda reason)
  if(ONNXDROP_CUDA STREQUAL "ON")
    message(FATAL_ERROR "ONNXDROP_CUDA is ON, but ${reason}. Name a working nvcc in CUDACXX, or set ONNXDROP_CUDA=OFF.")
  endif()
  message(STATUS "Not building onnxdrop's CUDA library: ${reason}.")
  return()
endmacro()

# Under pip, ../backend/onnxdrop_backend.py may have chosen the compiler, or fetched one, and named it in CUDACXX.
if(DEFINED CMAKE_CUDA_COMPILER)
  set(nvcc ${CMAKE_CUDA_COMPILER})
elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
  set(nvcc $ENV{CUDACXX})
else()
  find_program(nvcc nvcc PATHS ENV CUDA_PATH ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
  if(NOT nvcc)
    do_without_cuda("nvcc was not found")
  endif()
endif()

execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
if(NOT banner MATCHES "release ([0-9]+\\.[0-9]+)")
  do_without_cuda("${nvcc} does not run")
elseif(CMAKE_MATCH_1 VERSION_LESS 12.0)
  do_without_cuda("${nvcc} is version ${CMAKE_MATCH_1}, and 12.0 or later is needed")
endif()

# PyPI's nvcc looks for its runtime in lib64, but has it in lib. CMake notes where the linker searched while it tried
# the compiler, and links the library with the same folders.
cmake_path(GET nvcc PARENT_PATH nvcc_folder)
cmake_path(GET nvcc_folder PARENT_PATH toolkit)
if(EXISTS "${toolkit}/lib/libcudart_static.a" AND NOT EXISTS "${toolkit}/lib64")
  string(JOIN ":" library_path "${toolkit}/lib" $ENV{LIBRARY_PATH})
  set(ENV{LIBRARY_PATH} "${library_path}")
endif()

# A failure in enable_language is fatal, so another process tries first. It builds a real kernel, since an nvcc that
# manages an empty file can still choke on the host's standard library.
if(ONNXDROP_CUDA STREQUAL "AUTO" AND NOT ONNXDROP_WORKING_NVCC STREQUAL nvcc)
  set(probe ${CMAKE_CURRENT_BINARY_DIR}/probe)
  file(REMOVE_RECURSE ${probe})
  execute_process(
    COMMAND ${CMAKE_COMMAND} -S ${CMAKE_CURRENT_SOURCE_DIR}/probe -B ${probe} -G ${CMAKE_GENERATOR}
      "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}" "-DCMAKE_CUDA_COMPILER=${nvcc}"
    RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(failed)
    file(WRITE ${probe}.log "${log}")
    do_without_cuda("${nvcc} cannot build a kernel here (see ${probe}.log)")
  endif()
  set(ONNXDROP_WORKING_NVCC ${nvcc} CACHE INTERNAL "")
endif()

# Machine code for each generation that this nvcc knows. Every other GPU since sm_80 compiles the PTX.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
  execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE known)
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80)
  foreach(architecture 86 89 90 100 120)
    if(known MATCHES "sm_${architecture}([^0-9]|$)")
      list(APPEND CMAKE_CUDA_ARCHITECTURES ${architecture}-real)
    endif()
  endforeach()
endif()

set(CMAKE_CUDA_COMPILER ${nvcc})
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# Static, so that the library loads where there is no CUDA at all.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
message(STATUS "Building onnxdrop's CUDA library for ${CMAKE_CUDA_ARCHITECTURES} with ${nvcc}")

onnxdrop_add_library(onnxdrop_cuda ${kernel_sources})
target_compile_definitions(onnxdrop_cuda PRIVATE ONNXDROP_WITH_CUDA)
target_compile_options(onnxdrop_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--threads=0;-Xfatbin=-compress-all>")
install(TARGETS onnxdrop_cuda LIBRARY DESTINATION onnxdrop/lib)
