// The CPU kernels without onnxruntime or Python, so that they can run on an emulated processor. They must give the
// published vectors, and the bits of a plain loop over custom_ops/core. Prints the instruction set and a digest of
// every result, which must be the same on any processor. The reducer need only be close to a plain softmax.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "core/philox.h"
#include "cpu/conv.h"
#include "cpu/dropout.h"
#include "cpu/instruction_set.h"
#include "cpu/int8.h"
#include "cpu/reducer.h"

namespace onnxdrop {
namespace {

uint64_t digest = 0;

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "wrong: %s\n", what);
  std::exit(1);
}

void check_philox(Block counter, Key key, Block expected) {
  const Block words = philox(counter, key);
  require(std::memcmp(&words, &expected, sizeof words) == 0, "a published Philox vector");
}

template <class T>
void check_dropout(DropoutCall call) {
  const Layout layout = call.layout;
  std::vector<T> x(layout.count), y(layout.count), applied(layout.count);
  std::vector<uint8_t> mask(layout.parts * mask_row_bytes(layout));
  for (int64_t i = 0; i < layout.count; ++i) x[i] = narrow<T>(static_cast<Real<T>>(i % 1001 - 500) / 7);

  const DropoutKernels& kernels = cpu::dropout_kernels();
  call.x = x.data();
  call.y = y.data();
  kernels.dropout(call, {});
  call.layout = by_part(layout);
  call.y = mask.data();
  kernels.mask(call, {});
  call.layout = layout;
  call.forward = false;
  call.mask = mask.data();
  call.y = applied.data();
  kernels.apply(call, {});

  for (int64_t i = 0; i < layout.count; ++i) {
    const Line line = locate(layout, i / layout.width);
    const int64_t at = layout.shared_width ? 0 : i % layout.width;
    const Block draws = philox({low_half(at / 8), line.w1, line.w2, line.w3}, part_key(call.keys + 4 * line.part, 3));
    const bool kept = keep_bits(draws, keep_threshold(*call.ratio, true)) >> at % 8 & 1;
    const int64_t bit = mask_bit(layout, i);
    require((mask[bit / 8] >> bit % 8 & 1) == kept, "DropoutMask");
    for (const bool forward : {true, false}) {
      const T expected = scaled(x[i], kept, make_scaling<Real<T>>(call.variant, *call.ratio, true, forward));
      require(std::memcmp(&(forward ? y : applied)[i], &expected, sizeof(T)) == 0,
              forward ? "Dropout" : "DropoutApply");
    }
    uint64_t bits = 0;
    std::memcpy(&bits, &y[i], sizeof(T));
    digest = digest * 1099511628211 + bits;
  }
}

template <class T>
void check_reducer(DType dtype, int64_t places) {
  constexpr int64_t kSamples = 3, kClasses = 21;
  const Reduction r{Reading::kLogits, false, 1, kClasses, places};
  const int64_t size = r.sample_size();
  std::vector<T> x(kSamples * size);
  for (size_t i = 0; i < x.size(); ++i) x[i] = narrow<T>(static_cast<Real<T>>(i * i % 101) / 7);
  std::vector<double> sums(r.sums_size()), mean(size), probs(size), entropy(places), other(size);
  cpu::reducer_kernels().accumulate({r, dtype, false, kSamples, x.data(), nullptr, sums.data()}, {});
  double* unread = other.data();
  cpu::reducer_kernels().statistics(
      {r, sums.data(), mean.data(), unread, unread, unread, probs.data(), nullptr, entropy.data(), unread, nullptr},
      {});

  const double tolerance = r.allows_float32(dtype) ? 2e-6 : 1e-12;
  for (int64_t place = 0; place < places; ++place) {
    const auto value = [&](int64_t s, int64_t c) -> double { return widen(x[s * size + c * places + place]); };
    double totals[kSamples] = {}, surprise = 0;
    for (int64_t s = 0; s < kSamples; ++s) {
      for (int64_t c = 0; c < kClasses; ++c) totals[s] += std::exp(value(s, c));
    }
    for (int64_t c = 0; c < kClasses; ++c) {
      double average = 0, p = 0;
      for (int64_t s = 0; s < kSamples; ++s) {
        average += value(s, c) / kSamples;
        p += std::exp(value(s, c)) / totals[s] / kSamples;
      }
      require(std::abs(mean[c * places + place] - average) < 1e-12, "the reducer's mean");
      require(std::abs(probs[c * places + place] / p - 1) < tolerance, "the reducer's probabilities");
      surprise -= p * std::log(p);
    }
    require(std::abs(entropy[place] / surprise - 1) < tolerance, "the reducer's entropy");
  }
}

// The digest alone says whether rows are rounded alike. The product is checked against plain sums.
void check_int8() {
  constexpr int64_t kRows = 7, kDepth = 100, kColumns = 21;
  const int64_t depth = padded_depth(kDepth);
  std::vector<float> x(kRows * kDepth), steps(kRows), ones(kColumns, 1), y(kRows * kColumns), expected(y.size());
  for (size_t i = 0; i < x.size(); ++i) x[i] = static_cast<float>(i * i % 101) / 7 - 5;
  std::vector<uint8_t> levels(kRows * depth);
  const Int8Kernels& kernels = cpu::int8_kernels();
  kernels.quantize({kRows, kDepth, x.data(), levels.data(), steps.data()}, {});
  for (const uint8_t level : levels) digest = digest * 1099511628211 + level;

  std::vector<int8_t> panels(panel_count(kColumns) * depth * kPanelColumns);
  std::vector<int32_t> totals(kColumns), sums(y.size());
  for (int64_t column = 0; column < kColumns; ++column) {
    for (int64_t k = 0; k < depth; ++k) {
      const int weight = static_cast<int>((k * k + 5 * column) % 33) - 16;
      const int64_t run = column / kPanelColumns * (depth / kDepthRun) + k / kDepthRun;
      panels[(run * kPanelColumns + column % kPanelColumns) * kDepthRun + k % kDepthRun] = static_cast<int8_t>(weight);
      totals[column] += weight;
      for (int64_t row = 0; row < kRows; ++row) {
        sums[row * kColumns + column] += (levels[row * depth + k] - kZeroLevel) * weight;
      }
    }
  }
  const float* one = ones.data();
  kernels.rescale({kRows, kColumns, sums.data(), steps.data(), one, one, expected.data()}, {});
  kernels.multiply(
      {kRows, depth, kColumns, levels.data(), panels.data(), totals.data(), steps.data(), one, one, y.data()}, {});
  require(y == expected, "MultiplyLevels");
  for (const float value : y) digest = digest * 1099511628211 + bit_cast<uint32_t>(value);
}

// The digest alone says whether each kind of layer is computed alike.
void check_layer(LayerKind kind, Activation activation) {
  constexpr int64_t kSide = 5, kChannels = 21, kTaps = 9;
  const auto filled = [](int64_t count) {
    std::vector<float> values(count);
    for (int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(i * i % 101 - 50) / 37;
    return values;
  };
  const auto x = filled(kSide * kSide * kChannels), table = filled(kTableRows * kChannels);
  const auto weights = filled(panel_count(kChannels) * kTaps * (kChannels + kDepthRun) * kPanelColumns);
  std::vector<int8_t> levels;
  for (const float weight : weights) levels.push_back(static_cast<int8_t>(weight * 40));
  const std::vector<int32_t> column_sums(kChannels, 3);
  std::vector<float> y(x.size());

  LayerCall call{};
  call.kind = kind, call.activation = activation;
  call.samples = call.groups = 1, call.channels = call.columns = kChannels;
  call.axes[1] = call.axes[2] = {kSide, 3, 1, 1, 1, kSide, 1, 0, kSide};
  call.sources = {{x.data(), 0, kChannels}};
  call.panels = kind == LayerKind::kLevels ? static_cast<const void*>(levels.data()) : weights.data();
  call.table = call.addend.data = call.factors.data = call.input_scales = table.data();
  call.column_sums = column_sums.data(), call.y = y.data();
  cpu::conv_kernels().layer(call, {});
  require(y != std::vector<float>(y.size()), "a layer's result");
  for (const float value : y) digest = digest * 1099511628211 + bit_cast<uint32_t>(value);
}

void check_all() {
  check_philox({0, 0, 0, 0}, {0, 0}, {0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8});
  check_philox({~0u, ~0u, ~0u, ~0u}, {~0u, ~0u}, {0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD});
  check_philox({0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344}, {0xA4093822, 0x299F31D0},
               {0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1});

  std::vector<int64_t> keys(4 * 37);
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = seed_value(1, i);
  const float ratio = 0.3f;
  const bool active = true;
  for (const Layout& layout : {make_layout({40001}, 1, 0, {}), make_layout({37, 3, 7, 7}, 37, 0, {}),
                               make_layout({3, 19, 136}, 19, 1, {}), make_layout({4, 9, 5, 5}, 2, 0, {2, 3})}) {
    for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16}) {
      for (const Variant variant : {Variant::kInverted, Variant::kAlpha}) {
        const DropoutCall call{layout, dtype,       variant, true,    3,      nullptr,
                               &ratio, keys.data(), nullptr, &active, nullptr};
        with_float_type(dtype, [&](auto type) { check_dropout<decltype(type)>(call); });
      }
    }
  }
  for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16}) {
    for (const int64_t places : {1, 37}) {
      with_float_type(dtype, [&](auto type) { check_reducer<decltype(type)>(dtype, places); });
    }
  }
  check_int8();
  for (const LayerKind kind : {LayerKind::kDense, LayerKind::kLevels, LayerKind::kDepthwise, LayerKind::kMaximum}) {
    for (int activation = 0; activation < kActivationCount; ++activation) {
      check_layer(kind, static_cast<Activation>(activation));
    }
  }
  std::printf("%s %016llx\n", cpu::name_of(cpu::instruction_set()), static_cast<unsigned long long>(digest));
}

}  // namespace
}  // namespace onnxdrop

int main() { onnxdrop::check_all(); }
