# What does not depend on onnxruntime's version. build.py adds this folder to custom_ops, as the shim's runtime.
file(GLOB kernel_emulations CONFIGURE_DEPENDS kernels/*.cc)
add_library(standin SHARED
  blas.cc controls.cc dnn.cc dnn_graph.cc dnn_pooling.cc driver.cc launch.cc ledger.cc memory.cc runtime.cc streams.cc
  ${kernel_emulations})
target_link_libraries(standin PRIVATE onnxdrop_options)
target_include_directories(standin PRIVATE .)
target_include_directories(standin SYSTEM PRIVATE ${STANDIN_CUDA_HEADERS})
set_target_properties(standin PROPERTIES CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${STANDIN_FOLDER})

# onnxdrop's CUDA library, laid out as in the package.
onnxdrop_add_library(standin_operators submit.cc)
target_link_libraries(standin_operators PRIVATE onnxdrop_emulated_kernels standin)
target_compile_definitions(standin_operators PRIVATE ONNXDROP_WITH_CUDA)
set_target_properties(standin_operators PROPERTIES
  OUTPUT_NAME onnxdrop_cuda LIBRARY_OUTPUT_DIRECTORY ${STANDIN_FOLDER}/package/lib)
