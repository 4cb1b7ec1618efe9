#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "ledger.h"

namespace standin {
namespace {

constexpr size_t kAddressSpace = size_t{1} << 42;
// Memory opens, and is dirtied, a window at a time. So what is allocated and never touched costs nothing.
constexpr size_t kWindow = 1 << 20;
// Huge but finite as a float or a double, so that it neither passes for zero nor is taken for a deliberate NaN.
constexpr int kDirt = 0x4b;
const size_t kPage = sysconf(_SC_PAGESIZE);

struct Allocation {
  size_t bytes;
  int card;
  bool live;
  // For each window.
  std::vector<bool> touched;
};

char* const first_address =
    static_cast<char*>(mmap(nullptr, kAddressSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
char* next_address = first_address;
auto& allocations = *new std::map<char*, Allocation>;
auto& used_by_card = *new std::map<int, size_t>;
auto& pinned = *new std::map<const char*, size_t>;

thread_local DeviceAccess* access_of_thread = nullptr;
auto& opened = *new std::vector<std::pair<char*, size_t>>;
struct sigaction outer_handler;

size_t whole_pages(size_t bytes) { return (bytes + kPage - 1) / kPage * kPage; }

void open_pages(char* start, size_t bytes) {
  if (mprotect(start, bytes, PROT_READ | PROT_WRITE)) std::abort();
  opened.emplace_back(start, bytes);
}

}  // namespace

Usage& usage() {
  static Usage only;
  return only;
}

size_t free_bytes(int card) {
  const auto held = lock();
  return usage().limit - std::min(usage().limit, used_by_card[card]);
}

void* allocate(size_t bytes) {
  const auto held = lock();
  if (bytes > free_bytes(current_card())) return nullptr;
  char* const start = next_address;
  // The page after it belongs to nobody, to catch what runs past the end.
  next_address += whole_pages(bytes) + kPage;
  if (first_address == MAP_FAILED || !is_on_device(next_address)) {
    fault("the stand-in has no address space left");
    std::abort();
  }
  allocations[start] = {bytes, current_card(), true, std::vector<bool>(bytes / kWindow + 1)};
  used_by_card[current_card()] += bytes;
  usage().used += bytes;
  usage().peak = std::max(usage().peak, usage().used);
  return start;
}

bool release(void* pointer) {
  const auto held = lock();
  const auto found = allocations.find(static_cast<char*>(pointer));
  if (found == allocations.end() || !found->second.live) return false;
  Allocation& allocation = found->second;
  allocation.live = false;
  used_by_card[allocation.card] -= allocation.bytes;
  usage().used -= allocation.bytes;
  madvise(pointer, whole_pages(allocation.bytes), MADV_DONTNEED);
  return true;
}

bool is_on_device(const void* pointer) { return pointer >= first_address && pointer < first_address + kAddressSpace; }

void* allocate_pinned(size_t bytes) {
  const auto held = lock();
  char* const start = static_cast<char*>(std::aligned_alloc(kPage, whole_pages(bytes)));
  if (start) pinned[start] = bytes;
  return start;
}

bool release_pinned(void* pointer) {
  const auto held = lock();
  if (!pinned.erase(static_cast<char*>(pointer))) return false;
  std::free(pointer);
  return true;
}

bool is_pinned(const void* pointer) {
  const auto held = lock();
  const auto after = pinned.upper_bound(static_cast<const char*>(pointer));
  if (after == pinned.begin()) return false;
  const auto [start, bytes] = *std::prev(after);
  return pointer < start + bytes;
}

// The handler is installed anew each time, because Python's faulthandler and others replace it.
DeviceAccess::DeviceAccess(const std::string& operation, int card) : operation_(operation), card_(card) {
  struct sigaction handler = {};
  handler.sa_sigaction = on_segmentation_fault;
  handler.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &handler, &outer_handler);
  access_of_thread = this;
}

DeviceAccess::~DeviceAccess() {
  access_of_thread = nullptr;
  sigaction(SIGSEGV, &outer_handler, nullptr);
  for (const auto& [start, bytes] : opened) mprotect(start, bytes, PROT_NONE);
  opened.clear();
}

// It may allocate: the signal comes from a kernel's own access, never from inside malloc.
void DeviceAccess::on_segmentation_fault(int, siginfo_t* details, void*) {
  if (access_of_thread && is_on_device(details->si_addr)) {
    access_of_thread->open(static_cast<char*>(details->si_addr));
    return;
  }
  if (access_of_thread) fault("illegal address in " + access_of_thread->operation_);
  // The access is tried again, and ends the process in the usual way.
  sigaction(SIGSEGV, &outer_handler, nullptr);
}

void DeviceAccess::open(char* address) {
  // The first allocation lies at the first address, so one comes before any address that a kernel was given.
  auto& [start, allocation] = *std::prev(allocations.upper_bound(address));
  const size_t offset = address - start, size = whole_pages(allocation.bytes);
  if (offset >= size || !allocation.live) {
    fault((offset >= size ? "access past the end of an allocation in " : "use after free in ") + operation_);
    open_pages(start + offset / kPage * kPage, kPage);
    return;
  }
  if (card_ != kAnyCard && card_ != allocation.card) {
    fault("wrong device: " + operation_ + " runs on card " + std::to_string(card_) + " and touches memory of card " +
          std::to_string(allocation.card));
  }
  const size_t window = offset / kWindow, bytes = std::min(kWindow, size - window * kWindow);
  open_pages(start + window * kWindow, bytes);
  // With no kernel to overwrite it, dirt would only reach the host as results.
  if (!allocation.touched[window] && ledger().compute) std::memset(start + window * kWindow, kDirt, bytes);
  allocation.touched[window] = true;
}

}  // namespace standin
