// Streams of bits, lowest first.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The CPU kernels need a little-endian processor."
#endif

namespace onnxdrop::cpu {

// The most that one access moves: a 64-bit word, less the byte that may be partly used.
constexpr int kMaxBits = 56;
// Bit buffers are read and written a word at a time, so they need this many spare bytes at their end.
constexpr int kBitSlack = 16;

constexpr uint64_t low_bits(int count) { return (uint64_t{1} << count) - 1; }

// `count` bits from position `bit` of a buffer of `size` bytes, which needs no slack.
inline uint64_t read_bits(const uint8_t* bytes, int64_t size, int64_t bit, int count) {
  const int64_t first = bit >> 3;
  uint64_t word = 0;
  if (first + 8 <= size) {
    std::memcpy(&word, bytes + first, 8);
  } else {
    std::memcpy(&word, bytes + first, static_cast<size_t>(size - first));
  }
  return word >> (bit & 7) & low_bits(count);
}

class BitWriter {
 public:
  explicit BitWriter(uint8_t* buffer) : next_(buffer) {}

  // `bits` has none set above `count`, which is at most kMaxBits.
  void append(uint64_t bits, int count) {
    pending_ |= bits << used_;
    std::memcpy(next_, &pending_, 8);
    used_ += static_cast<unsigned>(count);
    next_ += used_ >> 3;
    pending_ >>= used_ & ~7u;
    used_ &= 7;
  }

  void repeat(bool bit, int count) {
    const uint64_t bits = uint64_t{0} - bit;
    for (; count > kMaxBits; count -= kMaxBits) append(bits & low_bits(kMaxBits), kMaxBits);
    append(bits & low_bits(count), count);
  }

  // Fills the last byte up with zeros.
  void pad() { append(0, static_cast<int>(-used_ & 7)); }

  // Just past the last whole byte.
  uint8_t* end() const { return next_; }
  // Goes on at `next`, taking along the bits of an unfinished byte.
  void move_to(uint8_t* next) { next_ = next; }

 private:
  uint8_t* next_;
  uint64_t pending_ = 0;
  unsigned used_ = 0;
};

}  // namespace onnxdrop::cpu
