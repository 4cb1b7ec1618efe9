# The CUDA kernels, launchers and adapters, built by the host's compiler. For tests only: it is never installed.
onnxdrop_add_library(onnxdrop_shim ${kernel_sources} fiber.cc grid.cc runtime.cc)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-xc++")
target_include_directories(onnxdrop_shim BEFORE PRIVATE .)
target_compile_definitions(onnxdrop_shim PRIVATE ONNXDROP_CUDA_SHIM)
# Kernels read tensors through vector types, and a shadow stack would take a switch of fibers for an attack.
target_compile_options(onnxdrop_shim PRIVATE -fno-strict-aliasing -fcf-protection=none -Wno-unknown-pragmas)
