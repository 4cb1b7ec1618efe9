// Device memory: host pages that are closed except while an operation runs. No address is given out twice.
#pragma once

#include <csignal>
#include <cstddef>
#include <string>

namespace standin {

struct Usage {
  // The first two are summed over the cards. The limit holds for each.
  size_t used = 0;
  size_t peak = 0;
  size_t limit = size_t{16} << 30;
};

// Read and write it under the lock.
Usage& usage();
size_t free_bytes(int card);

// On the current card. Null when that is full.
void* allocate(size_t bytes);
// False unless `allocate` gave this pointer, and it is still live.
bool release(void* pointer);
// Whether live or not.
bool is_on_device(const void* pointer);

void* allocate_pinned(size_t bytes);
bool release_pinned(void* pointer);
bool is_pinned(const void* pointer);

constexpr int kAnyCard = -1;

// While one exists, device memory opens where it is touched. Touching what is not allocated, or is on another card than
// `card`, is recorded as a fault of `operation`. Hold the lock for as long.
class DeviceAccess {
 public:
  DeviceAccess(const std::string& operation, int card);
  ~DeviceAccess();
  DeviceAccess(const DeviceAccess&) = delete;
  DeviceAccess& operator=(const DeviceAccess&) = delete;

 private:
  static void on_segmentation_fault(int, siginfo_t* details, void*);
  void open(char* address);

  const std::string& operation_;
  const int card_;
};

}  // namespace standin
