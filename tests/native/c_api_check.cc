// Holds custom_ops/ort/c_api.h against onnxruntime's official header. It only has to compile.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "core/dtype.h"
#include "ort/c_api.h"

namespace ours = onnxdrop::ort;
using onnxdrop::DType;
using ours::CustomOp;

// An official type as this project spells it: enumerations are ints, and three structures have other names.
template <class T>
struct Spelled {
  static_assert(!std::is_enum_v<T> || sizeof(std::conditional_t<std::is_enum_v<T>, T, int>) == sizeof(int));
  using Type = std::conditional_t<std::is_enum_v<T>, int, T>;
};
template <>
struct Spelled<const OrtApi*> {
  using Type = const ours::Api*;
};
template <>
struct Spelled<const OrtCustomOp*> {
  using Type = const ours::CustomOp*;
};
template <class Result, class... Parameters, bool kNoexcept>
struct Spelled<Result (*)(Parameters...) noexcept(kNoexcept)> {
  using Type = typename Spelled<Result>::Type (*)(typename Spelled<Parameters>::Type...);
};

#define CHECK_FUNCTION(position, name, Result, ...)                  \
  static_assert(offsetof(OrtApi, name) == position * sizeof(void*)); \
  static_assert(position * sizeof(void*) < sizeof(ours::Api));       \
  static_assert(std::is_same_v<Spelled<decltype(OrtApi::name)>::Type, Result (*)(__VA_ARGS__)>);
ONNXDROP_ORT_FUNCTIONS(CHECK_FUNCTION)

#define CHECK_MEMBER(Struct, name)                                            \
  static_assert(offsetof(Ort##Struct, name) == offsetof(ours::Struct, name)); \
  static_assert(std::is_same_v<Spelled<decltype(Ort##Struct::name)>::Type, decltype(ours::Struct::name)>)
CHECK_MEMBER(ApiBase, GetApi);
CHECK_MEMBER(ApiBase, GetVersionString);
CHECK_MEMBER(CustomOp, version);
CHECK_MEMBER(CustomOp, CreateKernel);
CHECK_MEMBER(CustomOp, GetName);
CHECK_MEMBER(CustomOp, GetExecutionProviderType);
CHECK_MEMBER(CustomOp, GetInputType);
CHECK_MEMBER(CustomOp, GetInputTypeCount);
CHECK_MEMBER(CustomOp, GetOutputType);
CHECK_MEMBER(CustomOp, GetOutputTypeCount);
CHECK_MEMBER(CustomOp, KernelCompute);
CHECK_MEMBER(CustomOp, KernelDestroy);
CHECK_MEMBER(CustomOp, GetInputCharacteristic);
CHECK_MEMBER(CustomOp, GetOutputCharacteristic);
CHECK_MEMBER(CustomOp, GetInputMemoryType);
CHECK_MEMBER(CustomOp, GetVariadicInputMinArity);
CHECK_MEMBER(CustomOp, GetVariadicInputHomogeneity);
CHECK_MEMBER(CustomOp, GetVariadicOutputMinArity);
CHECK_MEMBER(CustomOp, GetVariadicOutputHomogeneity);
CHECK_MEMBER(CustomOp, CreateKernelV2);
CHECK_MEMBER(CustomOp, KernelComputeV2);
CHECK_MEMBER(CustomOp, InferOutputShapeFn);
CHECK_MEMBER(CustomOp, GetStartVersion);
CHECK_MEMBER(CustomOp, GetEndVersion);
CHECK_MEMBER(CustomOp, GetMayInplace);
CHECK_MEMBER(CustomOp, ReleaseMayInplace);
CHECK_MEMBER(CustomOp, GetAliasMap);
CHECK_MEMBER(CustomOp, ReleaseAliasMap);
static_assert(sizeof(OrtCustomOp) == sizeof(ours::CustomOp));

static_assert(ours::kApiVersion <= ORT_API_VERSION);
static_assert(ours::kFail == ORT_FAIL);
static_assert(ours::kInvalidArgument == ORT_INVALID_ARGUMENT);
static_assert(ours::kRequired == INPUT_OUTPUT_REQUIRED);
static_assert(ours::kVariadic == INPUT_OUTPUT_VARIADIC);
static_assert(ours::kDefaultMemory == OrtMemTypeDefault);

#define CHECK_DTYPE(name, official) \
  static_assert(static_cast<int>(DType::name) == ONNX_TENSOR_ELEMENT_DATA_TYPE_##official)
CHECK_DTYPE(kFloat32, FLOAT);
CHECK_DTYPE(kFloat64, DOUBLE);
CHECK_DTYPE(kFloat16, FLOAT16);
CHECK_DTYPE(kBFloat16, BFLOAT16);
CHECK_DTYPE(kUint8, UINT8);
CHECK_DTYPE(kInt32, INT32);
CHECK_DTYPE(kInt64, INT64);
CHECK_DTYPE(kBool, BOOL);
