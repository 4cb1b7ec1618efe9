// The order in which the CPU visits windows. It depends on the starts and shapes alone, never on the threads.
#pragma once

#include <vector>

#include "core/window.h"
#include "cpu/window_bands.h"

namespace onnxdrop::cpu {

// A batch's examples, sorted by (left, top, position in the batch) and grouped by window. Every start must fit.
class Runs {
 public:
  explicit Runs(const Windows& windows);
  Runs(const Runs&) = delete;

  const Run* data() const { return runs_.data(); }
  int64_t size() const { return static_cast<int64_t>(runs_.size()); }

 private:
  std::vector<int64_t> examples_;
  std::vector<Run> runs_;
};

// The bands that some of the given runs reach, from top to bottom.
class Bands {
 public:
  Bands(const Windows& windows, const Run* runs, int64_t count);
  Bands(const Bands&) = delete;

  const std::vector<Band>& all() const { return bands_; }

 private:
  std::vector<const Run*> members_;
  std::vector<Band> bands_;
};

}  // namespace onnxdrop::cpu
