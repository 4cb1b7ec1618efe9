#include "fiber.h"

#include <sys/mman.h>

#include <new>

#if defined(__SANITIZE_ADDRESS__)
#define ONNXDROP_ASAN 1
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define ONNXDROP_ASAN 1
#endif
#endif
#ifdef ONNXDROP_ASAN
#include <sanitizer/common_interface_defs.h>
#endif

#if defined(__x86_64__)
// swapcontext makes a system call on every switch, which would cost far more than the kernels do.
extern "C" void onnxdrop_swap_stacks(void** save, void* load);
asm(R"(
  .pushsection .text
  .type onnxdrop_swap_stacks, @function
onnxdrop_swap_stacks:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  pop %rax
  jmp *%rax
  .popsection
)");
#endif

namespace onnxdrop::shim {
namespace {

constexpr size_t kGuardBytes = 64 << 10;
constexpr size_t kStackBytes = 128 << 10;
constexpr size_t kStaggerBytes = 4 << 10;

Fiber* resumed = nullptr;

// AddressSanitizer has to be told which stack is in use.
void begin_switch([[maybe_unused]] void** token, [[maybe_unused]] const void* stack, [[maybe_unused]] size_t bytes) {
#ifdef ONNXDROP_ASAN
  __sanitizer_start_switch_fiber(token, stack, bytes);
#endif
}

void end_switch([[maybe_unused]] void* token, [[maybe_unused]] const void** left, [[maybe_unused]] size_t* bytes) {
#ifdef ONNXDROP_ASAN
  __sanitizer_finish_switch_fiber(token, left, bytes);
#endif
}

}  // namespace

Fiber::Fiber(void (*body)()) : body_(body) {
  mapping_ = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  mprotect(mapping_, kGuardBytes, PROT_NONE);
  char* stack = static_cast<char*>(mapping_) + kGuardBytes;
  // Stacks whose tops were all page-aligned would compete for the same few cache sets.
  static size_t made = 0;
  own_.stack = stack;
  own_.stack_bytes = kStackBytes - (made++ * 320) % kStaggerBytes;
#if defined(__x86_64__)
  // From the top: an empty return address for start, the address to jump to, and six registers.
  void** top = reinterpret_cast<void**>(stack + own_.stack_bytes);
  top[-2] = reinterpret_cast<void*>(&start);
  own_.stack_pointer = top - 8;
#else
  getcontext(&own_.registers);
  own_.registers.uc_stack.ss_sp = stack;
  own_.registers.uc_stack.ss_size = own_.stack_bytes;
  own_.registers.uc_link = nullptr;
  makecontext(&own_.registers, &start, 0);
#endif
}

Fiber::~Fiber() { munmap(mapping_, kGuardBytes + kStackBytes); }

void Fiber::resume() {
  resumed = this;
  void* token = nullptr;
  begin_switch(&token, own_.stack, own_.stack_bytes);
  swap(caller_, own_);
  end_switch(token, nullptr, nullptr);
}

void Fiber::pause() {
  void* token = nullptr;
  begin_switch(&token, caller_.stack, caller_.stack_bytes);
  swap(own_, caller_);
  end_switch(token, &caller_.stack, &caller_.stack_bytes);
}

void Fiber::start() {
  end_switch(nullptr, &resumed->caller_.stack, &resumed->caller_.stack_bytes);
  resumed->body_();
}

void Fiber::swap(Context& from, Context& to) {
#if defined(__x86_64__)
  onnxdrop_swap_stacks(&from.stack_pointer, to.stack_pointer);
#else
  swapcontext(&from.registers, &to.registers);
#endif
}

}  // namespace onnxdrop::shim
