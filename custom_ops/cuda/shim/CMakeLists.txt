# The CUDA kernels, built by the host's compiler. They call the functions that cuda_runtime.h declares, and each library
# that links them brings its own. For tests only: nothing here is installed.
add_library(onnxdrop_emulated_kernels OBJECT ${kernel_sources} fiber.cc grid.cc)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-xc++")
target_link_libraries(onnxdrop_emulated_kernels PUBLIC onnxdrop_options)
target_include_directories(onnxdrop_emulated_kernels BEFORE PUBLIC .)
# Kernels read tensors through vector types, and a shadow stack would take a switch of fibers for an attack.
target_compile_options(onnxdrop_emulated_kernels PUBLIC -fno-strict-aliasing -fcf-protection=none -Wno-unknown-pragmas)

# The kernels in the CPU's place, on the runtime in runtime.cc.
onnxdrop_add_library(onnxdrop_shim runtime.cc)
target_link_libraries(onnxdrop_shim PRIVATE onnxdrop_emulated_kernels)
target_compile_definitions(onnxdrop_shim PRIVATE ONNXDROP_CUDA_SHIM)

# A folder that links them to another runtime, as tests/cuda/standin does.
if(ONNXDROP_SHIM_RUNTIME)
  add_subdirectory(${ONNXDROP_SHIM_RUNTIME} runtime)
endif()
