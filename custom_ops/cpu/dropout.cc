#include "cpu/dropout.h"

#include <algorithm>

#include "core/philox.h"

namespace onnxdrop::cpu {
namespace {

template <class Visit>
void for_each_element(const DropoutCall& call, Visit visit) {
  const Layout& layout = call.layout;
  const uint32_t threshold = keep_threshold(*call.ratio, *call.active);
  for (int64_t index = 0; index < layout.count / layout.width; ++index) {
    const Line line = locate(layout, index);
    const Key key = part_key(call.keys + 4 * line.part, call.site);
    uint32_t bits = 0;
    for (int64_t i = 0; i < layout.width; ++i) {
      const int64_t at = layout.shared_width ? 0 : i;
      if (at % 8 == 0) bits = keep_bits(philox({low_half(at / 8), line.w1, line.w2, line.w3}, key), threshold);
      visit(index * layout.width + i, bits >> at % 8 & 1);
    }
  }
}

void dropout(const DropoutCall& call, const Executor&) {
  with_float_type(call.dtype, [&](auto type) {
    using T = decltype(type);
    const auto scaling = make_scaling<Real<T>>(call.variant, *call.ratio, *call.active, call.forward);
    for_each_element(call, [&](int64_t i, bool kept) {
      static_cast<T*>(call.y)[i] = scaled(static_cast<const T*>(call.x)[i], kept, scaling);
    });
  });
}

void mask(const DropoutCall& call, const Executor&) {
  auto* bytes = static_cast<uint8_t*>(call.y);
  std::fill_n(bytes, call.layout.parts * mask_row_bytes(call.layout), uint8_t{0});
  for_each_element(call, [&](int64_t i, bool kept) {
    const int64_t bit = mask_bit(call.layout, i);
    bytes[bit / 8] |= static_cast<uint8_t>(kept << bit % 8);
  });
}

void apply(const DropoutCall& call, const Executor&) {
  with_float_type(call.dtype, [&](auto type) {
    using T = decltype(type);
    const auto scaling = make_scaling<Real<T>>(call.variant, *call.ratio, *call.active, false);
    for (int64_t i = 0; i < call.layout.count; ++i) {
      const int64_t bit = mask_bit(call.layout, i);
      const bool kept = !*call.active || (call.mask[bit / 8] >> bit % 8 & 1);
      static_cast<T*>(call.y)[i] = scaled(static_cast<const T*>(call.x)[i], kept, scaling);
    }
  });
}

}  // namespace

const DropoutKernels& dropout_kernels() {
  static constexpr DropoutKernels kernels{dropout, mask, apply, nullptr};
  return kernels;
}

}  // namespace onnxdrop::cpu
