// What a backend implements to serve the domain ai.onnxdrop.mc. The specification is onnxdrop/reference/reducer.py.
#pragma once

#include "core/dtype.h"
#include "core/executor.h"

namespace onnxdrop {

// The values are those of the attribute.
enum class Reading : int {
  kValues,
  kDirections,
  kLogits,
  kProbabilities,
  kIndependentLogits,
  kIndependentProbabilities,
  kIndependentLogProbabilities,
};

// Samples are [samples, groups, classes, places], and their sums [groups, planes, places].
struct Reduction {
  Reading reading;
  // Only where the reading has probabilities.
  bool has_squares;
  int64_t groups, classes, places;

  ONNXDROP_HD bool has_probs() const { return reading >= Reading::kLogits; }
  ONNXDROP_HD bool is_independent() const { return reading >= Reading::kIndependentLogits; }
  // Whether a class's term depends on the other classes.
  ONNXDROP_HD bool is_joint() const { return reading != Reading::kValues && !is_independent(); }
  // Whether terms may be computed in float32. Over more classes, its sums would drift.
  ONNXDROP_HD bool allows_float32(DType dtype) const {
    return is_joint() && has_probs() && places > 1 && classes <= 256 && dtype != DType::kFloat64;
  }

  // The first plane of each sum. Plane 0 counts the samples.
  ONNXDROP_HD int64_t shift() const { return 1; }
  ONNXDROP_HD int64_t first() const { return 1 + classes; }
  ONNXDROP_HD int64_t second() const { return 1 + 2 * classes; }
  // Probabilities, or unit vectors.
  ONNXDROP_HD int64_t terms() const { return 1 + 3 * classes; }
  // Entropies, or a one for each sample that has a direction.
  ONNXDROP_HD int64_t scores() const { return 1 + 4 * classes; }
  ONNXDROP_HD int64_t squares() const { return scores() + score_planes(); }

  ONNXDROP_HD int64_t score_planes() const { return is_independent() ? classes : 1; }
  ONNXDROP_HD int64_t planes() const {
    return reading == Reading::kValues ? terms() : squares() + (has_squares ? classes : 0);
  }
  ONNXDROP_HD int64_t sample_size() const { return groups * classes * places; }
  ONNXDROP_HD int64_t sums_size() const { return groups * planes() * places; }
  ONNXDROP_HD int64_t in_sums(int64_t group, int64_t plane, int64_t place) const {
    return (group * planes() + plane) * places + place;
  }
  ONNXDROP_HD int64_t in_sample(int64_t group, int64_t index, int64_t place) const {
    return (group * classes + index) * places + place;
  }
};

// One validated run of a node. Pointers are in the backend's memory. There may be no samples or no classes, but there
// are groups and places.
struct AccumulateCall {
  Reduction reduction;
  DType dtype;
  bool checked;
  int64_t samples;
  const void* x;
  const double* sums;  // null before the first sample
  double* new_sums;    // may be sums
};

// Likewise. The outputs that the reading lacks are empty.
struct StatisticsCall {
  Reduction reduction;
  const double* sums;
  double *mean, *variance, *deviation, *error;
  double *probs, *probs_error, *entropy, *information, *angle;
};

// Each reports a failure by throwing.
struct ReducerKernels {
  void (*accumulate)(const AccumulateCall& call, const Executor& executor);
  void (*statistics)(const StatisticsCall& call, const Executor& executor);
};

}  // namespace onnxdrop
