# Configures only where nvcc can compile and link one of the real kernels.
cmake_minimum_required(VERSION 3.24)
set(CMAKE_CUDA_ARCHITECTURES 75)
set(CMAKE_CUDA_STANDARD 17)
project(onnxdrop_probe LANGUAGES CUDA)

file(WRITE ${PROJECT_BINARY_DIR}/main.cu "#include \"cuda/seed.cu\"\nint main() {}\n")
try_compile(works ${PROJECT_BINARY_DIR}/try ${PROJECT_BINARY_DIR}/main.cu
  CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${PROJECT_SOURCE_DIR}/../.." OUTPUT_VARIABLE log)
if(NOT works)
  message(FATAL_ERROR "${log}")
endif()
