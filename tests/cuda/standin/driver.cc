// libcuda. Each card has its primary context, and no other.
#include <cuda.h>

#include <vector>

#include "ledger.h"
#include "memory.h"

using namespace standin;

namespace {

thread_local std::vector<int> earlier_cards;

// Counted from 1, since a null context is none.
CUcontext context_of(int card) { return reinterpret_cast<CUcontext>(intptr_t{card} + 1); }
int card_of(CUcontext context) { return static_cast<int>(reinterpret_cast<intptr_t>(context) - 1); }

}  // namespace

extern "C" {

CUresult cuInit(unsigned) { return card_count() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_INVALID_DEVICE";
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }

CUresult cuDeviceGet(CUdevice* device, int card) {
  if (card < 0 || card >= card_count()) return CUDA_ERROR_INVALID_DEVICE;
  *device = card;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = context_of(device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext* context) { return cuDevicePrimaryCtxRetain(context, current_card()); }

CUresult cuCtxSetCurrent(CUcontext context) {
  current_card() = context ? card_of(context) : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  earlier_cards.push_back(current_card());
  return cuCtxSetCurrent(context);
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (earlier_cards.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) cuCtxGetCurrent(context);
  current_card() = earlier_cards.back();
  earlier_cards.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* total, CUdevice) {
  const auto held = lock();
  *total = usage().limit;
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  *free = free_bytes(current_card());
  return cuDeviceTotalMem(total, current_card());
}
}
