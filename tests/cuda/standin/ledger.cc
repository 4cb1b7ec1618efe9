#include "ledger.h"

#include <cstdio>
#include <cstdlib>

namespace standin {

// State is never destroyed, here or elsewhere: onnxruntime still calls CUDA from its own static destructors.
std::unique_lock<std::recursive_mutex> lock() {
  static auto& mutex = *new std::recursive_mutex;
  return std::unique_lock(mutex);
}

Ledger& ledger() {
  static auto& only = *new Ledger;
  return only;
}

void count(const char* name, int64_t amount) {
  const auto held = lock();
  ledger().counts[name] += amount;
}

void fault(const std::string& what) {
  const auto held = lock();
  // Printed too, since nobody reads the ledger of a child process.
  if (ledger().faults.insert(what).second) std::fprintf(stderr, "Stand-in CUDA fault: %s\n", what.c_str());
}

void unemulated(const std::string& name) {
  const auto held = lock();
  ledger().unemulated.insert(name);
}

int card_count() {
  static const char* const setting = std::getenv("STANDIN_CARDS");
  static const int cards = setting ? std::atoi(setting) : 1;
  return cards;
}

int& current_card() {
  thread_local int card = 0;
  return card;
}

}  // namespace standin
