// Philox over vectors of lanes, for any width. An instruction set's file includes this once, in its unnamed namespace,
// having defined:
//   ONNXDROP_TARGET         the attribute that allows its instructions
//   Vector, kLanes          a register, and the 32-bit words that it holds
//   splat, load, store, sum, xor_of, shifted_left
//   product(words, m)       the halves of the 64-bit products: `low` in order, `high` in the order of `swapped`
//   swapped(words)          any order that is its own inverse, and that makes `product` cheapest
//   mixed(high, word, key)  the exclusive or of all three
//   transposed(fields)      four consecutive words from each of kLanes rows of `keys`, a lane for each row
//   kept_bits(blocks, t)    in each lane, bit i set when draw i reaches the threshold that splat_threshold made t from

// The keys of every round. Those of even rounds are swapped, as the words that they meet are.
struct Schedule {
  Vector k0[kRounds], k1[kRounds];
};

ONNXDROP_INLINE void expand(Schedule& schedule, Vector k0, Vector k1) {
  ONNXDROP_UNROLL
  for (uint32_t round = 0; round < kRounds; ++round) {
    schedule.k0[round] = sum(round % 2 ? k0 : swapped(k0), splat(round * kKeyStep0));
    schedule.k1[round] = sum(round % 2 ? k1 : swapped(k1), splat(round * kKeyStep1));
  }
}

// Through the rounds, w1 and w3 are swapped relative to w0 and w2. An even number of rounds restores the order.
ONNXDROP_INLINE Blocks odd_words_swapped(const Blocks& c) { return {c.w0, swapped(c.w1), c.w2, swapped(c.w3)}; }

// The rounds from kFirst on, for two vectors of lanes, so that one works while the other waits for its products.
template <int kFirst>
ONNXDROP_INLINE void finish_pair(Blocks (&blocks)[2], const Schedule (&keys)[2]) {
  ONNXDROP_UNROLL
  for (int round = kFirst; round < kRounds; ++round) {
    ONNXDROP_UNROLL
    for (int half = 0; half < 2; ++half) {
      Blocks& c = blocks[half];
      const Product p0 = product(c.w0, kMultiplier0), p1 = product(c.w2, kMultiplier1);
      c = {mixed(p1.high, c.w1, keys[half].k0[round]), p1.low, mixed(p0.high, c.w3, keys[half].k1[round]), p0.low};
      ONNXDROP_PIN(c.w0);
      ONNXDROP_PIN(c.w2);
    }
  }
  for (Blocks& c : blocks) c = odd_words_swapped(c);
}

// Only w0 changes from step to step, so half of the first two rounds is done once for all steps.
struct Opening {
  Vector w0;          // the counter's
  Vector into_first;  // meets w0's high product in the first round
  Blocks second;      // what the second round's words get from the constant half; w1 gets nothing
};

ONNXDROP_INLINE Opening open(const Blocks& counter, const Schedule& keys) {
  const Blocks c = odd_words_swapped(counter);
  const Product first = product(c.w2, kMultiplier1);
  const Product second = product(mixed(first.high, c.w1, keys.k0[0]), kMultiplier0);
  return {c.w0,
          xor_of(c.w3, keys.k1[0]),
          {xor_of(first.low, keys.k0[1]), splat(0), xor_of(second.high, keys.k1[1]), second.low}};
}

ONNXDROP_INLINE Blocks first_two_rounds(const Opening& opening, Vector step) {
  const Product first = product(sum(opening.w0, step), kMultiplier0);
  const Product second = product(xor_of(first.high, opening.into_first), kMultiplier1);
  return {xor_of(second.high, opening.second.w0), second.low, xor_of(first.low, opening.second.w2), opening.second.w3};
}

ONNXDROP_INLINE void philox_pair(Blocks (&blocks)[2], const Schedule (&keys)[2]) {
  for (Blocks& c : blocks) c = odd_words_swapped(c);
  finish_pair<0>(blocks, keys);
}

ONNXDROP_TARGET void part_keys(const int64_t* fields, int64_t count, int64_t site, uint32_t* k0, uint32_t* k1) {
  int64_t first = 0;
  for (; first + 2 * kLanes <= count; first += 2 * kLanes) {
    Blocks blocks[2], sample_stream[2];
    Schedule keys[2];
    for (int half = 0; half < 2; ++half) {
      const int64_t* rows = fields + 4 * (first + kLanes * half);
      const Blocks seed_row = transposed(rows);
      sample_stream[half] = transposed(rows + 2);
      blocks[half] = {seed_row.w2, seed_row.w3, sample_stream[half].w0, sample_stream[half].w1};
      expand(keys[half], seed_row.w0, seed_row.w1);
    }
    philox_pair(blocks, keys);
    for (int half = 0; half < 2; ++half) {
      const Blocks a = blocks[half];
      blocks[half] = {xor_of(sample_stream[half].w2, a.w2), xor_of(sample_stream[half].w3, a.w3), splat(low_half(site)),
                      splat(high_half(site))};
      expand(keys[half], a.w0, a.w1);
    }
    philox_pair(blocks, keys);
    for (int half = 0; half < 2; ++half) {
      store(k0 + first + kLanes * half, blocks[half].w0);
      store(k1 + first + kLanes * half, blocks[half].w1);
    }
  }
  portable_primitives().part_keys(fields + 4 * first, count - first, site, k0 + first, k1 + first);
}

ONNXDROP_TARGET void draw(const Lanes& lanes, int count, int steps, uint32_t threshold, uint32_t* words,
                          Backlog backlog) {
  const Vector least = splat_threshold(threshold);
  backlog.spread(count / (2 * kLanes) * steps);
  for (int first = 0; first < count; first += 2 * kLanes) {
    Schedule keys[2];
    Opening openings[2];
    ONNXDROP_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int i = first + kLanes * half;
      expand(keys[half], load(lanes.k[0] + i), load(lanes.k[1] + i));
      const Blocks counter{load(lanes.w[0] + i), load(lanes.w[1] + i), load(lanes.w[2] + i), load(lanes.w[3] + i)};
      openings[half] = open(counter, keys[half]);
    }
    for (int step = 0; step < steps; ++step) {
      backlog.advance();
      const Vector offset = splat(static_cast<uint32_t>(step));
      Blocks blocks[2] = {first_two_rounds(openings[0], offset), first_two_rounds(openings[1], offset)};
      finish_pair<2>(blocks, keys);
      ONNXDROP_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Vector bits = kept_bits(blocks[half], least);
        uint32_t* const word = words + (step >> 2) * count + first + kLanes * half;
        store(word, step & 3 ? sum(load(word), shifted_left(bits, (step & 3) * kBlockDraws)) : bits);
      }
    }
  }
}
