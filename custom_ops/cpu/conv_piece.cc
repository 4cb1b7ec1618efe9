#include "cpu/conv_piece.h"

#include <algorithm>
#include <limits>
#include <new>

#include "core/host_device.h"

namespace onnxdrop::cpu {

void Patch::cut(const LayerCall& call, const Piece& piece) {
  bool is_in_place = !mixes_channels(call.kind) && call.sources.size() == 1;
  int64_t firsts[kMapAxes];
  for (int i = 0; i < kMapAxes; ++i) {
    const MapAxis& axis = call.axes[i];
    const int64_t span = (piece.positions[i].end - piece.positions[i].begin - 1) * axis.stride + 1;
    firsts[i] = piece.positions[i].begin * axis.stride - axis.pad;
    // What lies between the taps of a widely dilated window is left out.
    const int64_t spacing = spacings_[i] = std::min(axis.dilation, span);
    places[i].resize((axis.kernel - 1) * spacing + span);
    int64_t source = firsts[i], in_tap = 0;
    for (int64_t& each : places[i]) {
      each = source >= 0 && source < axis.input ? source : -1;
      is_in_place &= each >= 0;
      source += ++in_tap == spacing ? axis.dilation - spacing + 1 : 1;
      in_tap = in_tap == spacing ? 0 : in_tap;
    }
  }
  const int64_t lanes = panel_count(call.channels) * kPanelColumns;
  by_channel.assign(lanes + kPanelColumns, 0);
  pixel_bytes = call.kind == LayerKind::kLevels ? ceil_div(call.channels, kDepthRun) * kDepthRun
                                                : (is_in_place ? call.channels : lanes) * int64_t{sizeof(float)};
  int64_t bytes = pixel_bytes, start = 0, reach = pixel_bytes;
  for (int i = kMapAxes - 1; i >= 0; --i) {
    strides_[i] = bytes;
    spacings_[i] = is_in_place ? call.axes[i].dilation : spacings_[i];
    start += firsts[i] * bytes;
    reach += (call.axes[i].kernel - 1) * spacings_[i] * bytes;
    bytes *= is_in_place ? call.axes[i].input : static_cast<int64_t>(places[i].size());
  }
  if (reach > std::numeric_limits<uint32_t>::max()) throw std::bad_alloc();
  if (is_in_place) {
    copy = nullptr;
    data =
        reinterpret_cast<const uint8_t*>(call.sources[0].data + piece.sample * call.sources[0].sample_stride) + start;
    return;
  }
  buffer_.resize(std::max<size_t>(buffer_.size(), ceil_div(bytes, kStepBytes)));
  data = copy = reinterpret_cast<uint8_t*>(buffer_.data());
}

void Patch::list_steps(const LayerCall& call, int64_t group, const float* seen) {
  const int64_t words = call.group_words(), first = group * words;
  steps.resize(call.taps() * words);
  Step* next = steps.data();
  int64_t weights = 0;
  for (int64_t z = 0; z < call.axes[0].kernel; ++z) {
    for (int64_t y = 0; y < call.axes[1].kernel; ++y) {
      for (int64_t x = 0; x < call.axes[2].kernel; ++x) {
        const int64_t tap =
            z * spacings_[0] * strides_[0] + y * spacings_[1] * strides_[1] + x * spacings_[2] * strides_[2];
        for (int64_t word = first; word < first + words; ++word, weights += kStepBytes) {
          *next = {static_cast<uint32_t>(tap + word * sizeof(float)), static_cast<uint32_t>(weights)};
          // The shift drops the sign, which a dropped value keeps.
          next += !seen || bit_cast<uint32_t>(seen[word]) << 1 != 0;
        }
      }
    }
  }
  steps.resize(next - steps.data());
}

void Patch::list_pixels(const LayerCall& call, const Piece& piece, int64_t phase) {
  // For each axis, what each position adds to a pixel's offsets. Positions whose output is cropped are left out.
  static thread_local std::vector<Pixel> along[kMapAxes];
  int64_t y_stride = call.columns;
  for (int i = kMapAxes - 1; i >= 0; --i) {
    const MapAxis& axis = call.axes[i];
    along[i].clear();
    for (int64_t position = piece.positions[i].begin; position < piece.positions[i].end; ++position) {
      const int64_t at = position * axis.phases + phase % axis.phases - axis.crop;
      if (at < 0 || at >= axis.output) continue;
      along[i].push_back({(position - piece.positions[i].begin) * axis.stride * strides_[i], at * y_stride,
                          at * call.addend.strides[i], at * call.factors.strides[i]});
    }
    phase /= axis.phases;
    y_stride *= axis.output;
  }
  const auto sum = [](const Pixel& a, const Pixel& b) {
    return Pixel{a.window + b.window, a.y + b.y, a.addend + b.addend, a.factors + b.factors};
  };
  const int64_t sample = piece.sample;
  const Pixel start{0, sample * y_stride, sample * call.addend.sample_stride, sample * call.factors.sample_stride};
  pixel_count = static_cast<int64_t>(along[0].size() * along[1].size() * along[2].size());
  pixels.resize(std::max<size_t>(pixels.size(), pixel_count + kMostTilePixels));
  Pixel* next = pixels.data();
  for (const Pixel& z : along[0]) {
    for (const Pixel& y : along[1]) {
      const Pixel line = sum(sum(start, z), y);
      for (const Pixel& x : along[2]) *next++ = sum(line, x);
    }
  }
  if (pixel_count) std::fill_n(next, kMostTilePixels, next[-1]);
}

}  // namespace onnxdrop::cpu
