cmake_minimum_required(VERSION 3.24)
project(onnxdrop LANGUAGES CXX)

# A setting comes from -D, or else from the environment variable of the same name.
macro(onnxdrop_setting name default)
  if(NOT DEFINED ${name})
    set(${name} "$ENV{${name}}")
  endif()
  if("${${name}}" STREQUAL "")
    set(${name} ${default})
  endif()
  string(TOUPPER "${${name}}" ${name})
endmacro()

onnxdrop_setting(ONNXDROP_CUDA AUTO)
onnxdrop_setting(ONNXDROP_WERROR OFF)
if(NOT ONNXDROP_CUDA MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "ONNXDROP_CUDA must be AUTO, ON or OFF, but is '${ONNXDROP_CUDA}'.")
endif()

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${ONNXDROP_WERROR})

# What every target is compiled with. A fused multiply-add would round once where the definition rounds twice, and
# a square root that may set errno is not vectorised.
add_library(onnxdrop_options INTERFACE)
target_include_directories(onnxdrop_options INTERFACE ${PROJECT_SOURCE_DIR})
if(MSVC)
  target_compile_options(onnxdrop_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:/W3;/fp:precise>")
  target_compile_definitions(onnxdrop_options INTERFACE _CRT_SECURE_NO_WARNINGS)
else()
  target_compile_options(onnxdrop_options INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-ffp-contract=off;-fno-trapping-math;-fno-math-errno>")
endif()

# Everything that the libraries have in common. Each compiles the registration table and the C interface for itself.
file(GLOB shared_sources CONFIGURE_DEPENDS core/*.cc cpu/*.cc ort/*.cc)
list(FILTER shared_sources EXCLUDE REGEX "/ort/library\\.cc$")
add_library(onnxdrop_shared OBJECT ${shared_sources})
target_link_libraries(onnxdrop_shared PUBLIC onnxdrop_options)

# A library that onnxruntime can load, from the shared code and any further sources.
function(onnxdrop_add_library name)
  add_library(${name} MODULE ${PROJECT_SOURCE_DIR}/ort/library.cc ${PROJECT_SOURCE_DIR}/direct/onnxdrop.cc ${ARGN})
  target_link_libraries(${name} PRIVATE onnxdrop_shared)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    # nodelete: the runtime closes a library with its last session, and would reload it for the next.
    target_link_options(${name} PRIVATE
      "LINKER:--version-script=${PROJECT_SOURCE_DIR}/ort/exports.map" "LINKER:-z,nodelete")
  endif()
endfunction()

onnxdrop_add_library(onnxdrop_cpu)
install(TARGETS onnxdrop_cpu LIBRARY DESTINATION onnxdrop/lib)

add_subdirectory(cuda)

# The dropout and reducer kernels as a program, for processors that can only be emulated.
set(kernel_check ${PROJECT_SOURCE_DIR}/../tests/native/kernel_check.cc)
if(EXISTS ${kernel_check})
  add_executable(kernel_check EXCLUDE_FROM_ALL ${kernel_check})
  target_link_libraries(kernel_check PRIVATE onnxdrop_shared)
endif()
