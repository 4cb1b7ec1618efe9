// Philox4x32-10 and the keys made from it. The specification is onnxdrop/reference/philox.py.
#pragma once

#include "core/host_device.h"

namespace onnxdrop {

constexpr uint32_t kMultiplier0 = 0xD2511F53;
constexpr uint32_t kMultiplier1 = 0xCD9E8D57;
constexpr uint32_t kKeyStep0 = 0x9E3779B9;
constexpr uint32_t kKeyStep1 = 0xBB67AE85;
constexpr int kRounds = 10;
// One block holds a 16-bit draw for each of this many consecutive elements.
constexpr int kBlockDraws = 8;

// A counter on the way in, random words on the way out.
struct Block {
  uint32_t w0, w1, w2, w3;
};

struct Key {
  uint32_t k0, k1;
};

ONNXDROP_HD uint32_t low_half(uint64_t value) { return static_cast<uint32_t>(value); }
ONNXDROP_HD uint32_t high_half(uint64_t value) { return static_cast<uint32_t>(value >> 32); }

ONNXDROP_HD Block philox(Block c, Key key) {
#if defined(__CUDA_ARCH__)
#pragma unroll
#elif defined(__GNUC__) && !defined(__CUDACC__)
#pragma GCC unroll 10
#endif
  for (int round = 0; round < kRounds; ++round) {
    const uint64_t p0 = uint64_t{c.w0} * kMultiplier0;
    const uint64_t p1 = uint64_t{c.w2} * kMultiplier1;
    c = {high_half(p1) ^ c.w1 ^ key.k0, low_half(p1), high_half(p0) ^ c.w3 ^ key.k1, low_half(p0)};
    key = {key.k0 + kKeyStep0, key.k1 + kKeyStep1};
  }
  return c;
}

// The key of one part, from its row of `keys`: (seed, row, sample, stream).
ONNXDROP_HD Key part_key(const int64_t* fields, int64_t site) {
  const int64_t seed = fields[0], row = fields[1], sample = fields[2], stream = fields[3];
  const Block a =
      philox({low_half(row), high_half(row), low_half(sample), high_half(sample)}, {low_half(seed), high_half(seed)});
  const Block b =
      philox({low_half(stream) ^ a.w2, high_half(stream) ^ a.w3, low_half(site), high_half(site)}, {a.w0, a.w1});
  return {b.w0, b.w1};
}

// Bit i is set when draw i of the block reaches the threshold.
ONNXDROP_HD uint32_t keep_bits(Block draws, uint32_t threshold) {
  // A dropped draw makes the difference negative. Shifting signs in is half the instructions of comparing, on a GPU.
  const auto shift_in = [threshold](uint32_t dropped, uint32_t word) {
    dropped = dropped << 1 | ((word >> 16) - threshold) >> 31;
    return dropped << 1 | ((word & 0xFFFF) - threshold) >> 31;
  };
  return shift_in(shift_in(shift_in(shift_in(0, draws.w3), draws.w2), draws.w1), draws.w0) ^ 0xFF;
}

// What a Seed node with the attribute `seed` gives on its run number `run`, counted from 0.
ONNXDROP_HD int64_t seed_value(int64_t seed, uint64_t run) {
  const Block words = philox({low_half(run), high_half(run), 0, 0}, {low_half(seed), high_half(seed)});
  return static_cast<int64_t>(words.w0 | uint64_t{words.w1} << 32);
}

}  // namespace onnxdrop
