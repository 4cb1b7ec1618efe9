// A function with a stack of its own that can pause and go on later, on the thread that resumes it.
#pragma once

#include <cstddef>
#if !defined(__x86_64__)
#include <ucontext.h>
#endif

namespace onnxdrop::shim {

class Fiber {
 public:
  // `body` starts on the first resume, and must never return.
  explicit Fiber(void (*body)());
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Runs the fiber until it calls pause.
  void resume();
  void pause();

 private:
  struct Context {
#if defined(__x86_64__)
    void* stack_pointer = nullptr;
#else
    ucontext_t registers;
#endif
    const void* stack = nullptr;
    size_t stack_bytes = 0;
  };

  static void start();
  static void swap(Context& from, Context& to);

  void (*body_)();
  void* mapping_;
  Context own_, caller_;
};

}  // namespace onnxdrop::shim
