// The part of onnxruntime's C ABI that this library uses. No wheel ships the official header, and the ABI only ever
// grows at its end, so a function's position in the table is all that must be known.
// tests/native/c_api_check.cc holds every position, signature and constant here against the official header.
#pragma once

#include <cstddef>
#include <cstdint>

struct OrtAllocator;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

namespace onnxdrop::ort {

// The first version that lets an operator work in place: onnxruntime 1.18.
constexpr uint32_t kApiVersion = 18;

// Values of the ABI's enumerations, which all have the size of an int.
constexpr int kFail = 1;
constexpr int kInvalidArgument = 2;
constexpr int kRequired = 0;
constexpr int kVariadic = 2;
constexpr int kDefaultMemory = 0;

struct Api;

struct ApiBase {
  const Api* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

struct CustomOp {
  uint32_t version;
  void* (*CreateKernel)(const CustomOp*, const Api*, const OrtKernelInfo*);
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  int (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  int (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void (*KernelCompute)(void*, OrtKernelContext*);
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  OrtStatus* (*CreateKernelV2)(const CustomOp*, const Api*, const OrtKernelInfo*, void**);
  OrtStatus* (*KernelComputeV2)(void*, OrtKernelContext*);
  OrtStatus* (*InferOutputShapeFn)(const CustomOp*, OrtShapeInferContext*);
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
  size_t (*GetMayInplace)(int**, int**);
  void (*ReleaseMayInplace)(int*, int*);
  size_t (*GetAliasMap)(int**, int**);
  void (*ReleaseAliasMap)(int*, int*);
};

// F(position, name, result, parameters...), by position.
#define ONNXDROP_ORT_FUNCTIONS(F)                                                                                 \
  F(0, CreateStatus, OrtStatus*, int, const char*)                                                                \
  F(2, GetErrorMessage, const char*, const OrtStatus*)                                                            \
  F(26, CreateCustomOpDomain, OrtStatus*, const char*, OrtCustomOpDomain**)                                       \
  F(27, CustomOpDomain_Add, OrtStatus*, OrtCustomOpDomain*, const CustomOp*)                                      \
  F(28, AddCustomOpDomain, OrtStatus*, OrtSessionOptions*, OrtCustomOpDomain*)                                    \
  F(51, GetTensorMutableData, OrtStatus*, OrtValue*, void**)                                                      \
  F(61, GetDimensionsCount, OrtStatus*, const OrtTensorTypeAndShapeInfo*, size_t*)                                \
  F(62, GetDimensions, OrtStatus*, const OrtTensorTypeAndShapeInfo*, int64_t*, size_t)                            \
  F(65, GetTensorTypeAndShape, OrtStatus*, const OrtValue*, OrtTensorTypeAndShapeInfo**)                          \
  F(78, GetAllocatorWithDefaultOptions, OrtStatus*, OrtAllocator**)                                               \
  F(85, KernelInfoGetAttribute_float, OrtStatus*, const OrtKernelInfo*, const char*, float*)                      \
  F(86, KernelInfoGetAttribute_int64, OrtStatus*, const OrtKernelInfo*, const char*, int64_t*)                    \
  F(87, KernelInfoGetAttribute_string, OrtStatus*, const OrtKernelInfo*, const char*, char*, size_t*)             \
  F(88, KernelContext_GetInputCount, OrtStatus*, const OrtKernelContext*, size_t*)                                \
  F(90, KernelContext_GetInput, OrtStatus*, const OrtKernelContext*, size_t, const OrtValue**)                    \
  F(91, KernelContext_GetOutput, OrtStatus*, OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**)       \
  F(93, ReleaseStatus, void, OrtStatus*)                                                                          \
  F(96, ReleaseValue, void, OrtValue*)                                                                            \
  F(99, ReleaseTensorTypeAndShapeInfo, void, OrtTensorTypeAndShapeInfo*)                                          \
  F(101, ReleaseCustomOpDomain, void, OrtCustomOpDomain*)                                                         \
  F(130, AddSessionConfigEntry, OrtStatus*, OrtSessionOptions*, const char*, const char*)                         \
  F(162, KernelInfoGetAttributeArray_float, OrtStatus*, const OrtKernelInfo*, const char*, float*, size_t*)       \
  F(163, KernelInfoGetAttributeArray_int64, OrtStatus*, const OrtKernelInfo*, const char*, int64_t*, size_t*)     \
  F(193, KernelContext_GetGPUComputeStream, OrtStatus*, const OrtKernelContext*, void**)                          \
  F(236, KernelInfoGetAttribute_tensor, OrtStatus*, const OrtKernelInfo*, const char*, OrtAllocator*, OrtValue**) \
  F(237, HasSessionConfigEntry, OrtStatus*, const OrtSessionOptions*, const char*, int*)                          \
  F(274, KernelContext_ParallelFor, OrtStatus*, const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*)

// The runtime's table of functions: `api.CreateStatus(...)` calls the one at CreateStatus's position.
struct Api {
#define ONNXDROP_DECLARE(position, name, Result, ...)                                    \
  template <class... Arguments>                                                          \
  Result name(Arguments... arguments) const {                                            \
    return reinterpret_cast<Result (*)(__VA_ARGS__)>(functions[position])(arguments...); \
  }
  ONNXDROP_ORT_FUNCTIONS(ONNXDROP_DECLARE)
#undef ONNXDROP_DECLARE

  void (*functions[275])();
};

}  // namespace onnxdrop::ort
