#include "cpu/window_plan.h"

#include <algorithm>
#include <numeric>

namespace onnxdrop::cpu {
namespace {

// Below this, clearing the radix sort's counters costs more than comparing.
constexpr size_t kLeastForRadix = 48;
// Fewer examples than this share a window's rows in cache about as well as a matrix product would in registers.
constexpr int64_t kLeastForProduct = 4;

struct Keyed {
  uint64_t key;
  int64_t example;
};

int bit_width(uint64_t value) {
  int bits = 0;
  for (; value; value >>= 1) ++bits;
  return bits;
}

// Stable. On random keys std::sort would take as long as the arithmetic of a small window.
void sort_by_key(std::vector<Keyed>& items) {
  if (items.size() < kLeastForRadix) {
    std::sort(items.begin(), items.end(),
              [](const Keyed& a, const Keyed& b) { return a.key != b.key ? a.key < b.key : a.example < b.example; });
    return;
  }
  uint64_t varying = 0;
  for (const Keyed& item : items) varying |= item.key ^ items[0].key;
  if (!varying) return;
  const int bits = bit_width(varying), widest = std::min(bit_width(items.size()), 11);
  const int passes = (bits + widest - 1) / widest, digit_bits = (bits + passes - 1) / passes;
  const uint64_t mask = (uint64_t{1} << digit_bits) - 1;
  std::vector<Keyed> sorted(items.size());
  std::vector<size_t> places(mask + 1);
  for (int shift = 0; shift < bits; shift += digit_bits) {
    std::fill(places.begin(), places.end(), 0);
    for (const Keyed& item : items) ++places[item.key >> shift & mask];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), size_t{0});
    for (const Keyed& item : items) sorted[places[item.key >> shift & mask]++] = item;
    items.swap(sorted);
  }
}

}  // namespace

Runs::Runs(const Windows& windows) : examples_(windows.batch) {
  const uint64_t tops = windows.rows - windows.height + 1;
  std::vector<Keyed> items(windows.batch);
  for (int64_t n = 0; n < windows.batch; ++n) items[n] = {windows.left[n] * tops + windows.top[n], n};
  sort_by_key(items);
  for (int64_t i = 0; i < windows.batch; ++i) examples_[i] = items[i].example;

  runs_.reserve(items.size());
  for (int64_t i = 0, count; i < windows.batch; i += count) {
    const int64_t most = std::min(kLongestRun, windows.batch - i), n = examples_[i];
    for (count = 1; count < most && items[i + count].key == items[i].key;) ++count;
    if (count < kLeastForProduct) count = 1;
    runs_.push_back({windows.top[n], windows.left[n], &examples_[i], count});
  }
}

Bands::Bands(const Windows& windows, const Run* runs, int64_t count) {
  if (count == 0 || windows.height == 0) return;
  // A small matrix has low bands, so that there are enough of them for the threads of an update.
  const int bits = windows.rows >= 512 ? 6 : windows.rows >= 128 ? 5 : 4;
  static_assert(kTallestBand == 1 << 6);
  const auto for_each_member = [&](auto visit) {
    for (const Run* run = runs; run < runs + count; ++run) {
      const int64_t last = (run->top + windows.height - 1) >> bits;
      for (int64_t band = run->top >> bits; band <= last; ++band) visit(band, run);
    }
  };
  std::vector<int64_t> places(((windows.rows - 1) >> bits) + 1);
  for_each_member([&](int64_t band, const Run*) { ++places[band]; });
  const int64_t total = std::accumulate(places.begin(), places.end(), int64_t{0});
  members_.resize(total);
  for (int64_t band = 0, place = 0; place < total; ++band) {
    const int64_t size = places[band];
    if (size == 0) continue;
    bands_.push_back({{band << bits, std::min((band + 1) << bits, windows.rows)}, &members_[place], size});
    places[band] = place;
    place += size;
  }
  for_each_member([&](int64_t band, const Run* run) { members_[places[band]++] = run; });
}

}  // namespace onnxdrop::cpu
