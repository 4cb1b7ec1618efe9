// What has happened on the stand-in cards, and the switches that tests set.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <string>

namespace standin {

struct Ledger {
  std::map<std::string, int64_t> counts;
  // What a real card would have refused, or got wrong in silence.
  std::set<std::string> faults;
  // Kernels and library calls that did nothing, because nobody has written them for the host.
  std::set<std::string> unemulated;

  bool compute = true;
  bool break_captures = false;
  bool corrupt_kernels = false;
};

// One lock guards all state, the ledger too, so the cards do one thing at a time.
std::unique_lock<std::recursive_mutex> lock();
Ledger& ledger();

void count(const char* name, int64_t amount = 1);
void fault(const std::string& what);
void unemulated(const std::string& name);

// STANDIN_CARDS, or 1.
int card_count();
// Of this thread.
int& current_card();

}  // namespace standin
