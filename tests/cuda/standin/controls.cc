// What card.py and the generated stubs call.
#include "ledger.h"
#include "memory.h"

using namespace standin;

namespace {

// It holds until this thread's next call.
const char* as_lines(const std::set<std::string>& texts) {
  const auto held = lock();
  thread_local std::string lines;
  lines.clear();
  for (const std::string& text : texts) lines += text + '\n';
  return lines.c_str();
}

}  // namespace

extern "C" {

void standin_not_emulated(const char* name) { unemulated(name); }
const char* standin_unemulated() { return as_lines(ledger().unemulated); }
const char* standin_faults() { return as_lines(ledger().faults); }

size_t standin_used() {
  const auto held = lock();
  return usage().used;
}

size_t standin_peak() {
  const auto held = lock();
  return usage().peak;
}

int64_t standin_count(const char* name) {
  const auto held = lock();
  return ledger().counts[name];
}

void standin_clear() {
  const auto held = lock();
  ledger().counts.clear();
  ledger().unemulated.clear();
  usage().peak = usage().used;
}

void standin_forget_faults() {
  const auto held = lock();
  ledger().faults.clear();
}

void standin_limit(size_t bytes) {
  const auto held = lock();
  usage().limit = bytes;
}

void standin_compute(bool enabled) {
  const auto held = lock();
  ledger().compute = enabled;
}

void standin_break_captures() {
  const auto held = lock();
  ledger().break_captures = true;
}

void standin_corrupt_kernels() {
  const auto held = lock();
  ledger().corrupt_kernels = true;
}

void standin_restore() {
  const auto held = lock();
  usage().limit = Usage().limit;
  ledger().compute = true;
  ledger().break_captures = ledger().corrupt_kernels = false;
}
}
