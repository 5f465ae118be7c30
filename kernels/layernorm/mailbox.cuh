// The warps of a team tell each other what they have found in their strips of a row.
//
// Posting never waits, and a warp collects a row's letters only a turn later, when they have
// usually come. That takes Hopper's barriers.
#pragma once
#include "ring.cuh"

// With d = x - origin and g = dy weight, these are a strip's sums of d, d d, g and g d.
enum { DISTANCES, SQUARES, G, G_DISTANCES };
using Sums = Array<Real, 4>;

struct Letter {
  Real origin;
  Sums sums;
};

// Adds up four numbers over a warp in six shuffles, where one by one would take twenty. Two lanes
// swap the half of their sums that the other keeps. Lanes 8k to 8k + 7 end with sum k.
__device__ inline Real sum_for_each_quarter(const Sums& mine, int lane) {
  const auto fold = [&](Real low, Real high, int distance) {
    const bool keeps_high = lane & distance;
    const Real kept = keeps_high ? high : low, given = keeps_high ? low : high;
    return kept + from_partner(given, distance);
  };
  return warp_reduce<8>(fold(fold(mine[0], mine[2], 16), fold(mine[1], mine[3], 16), 8), Sum{});
}

// Each team has one in each of its blocks.
struct Mailbox {
  // A warp posts row i once all have posted row i - 2. The slowest may then still be reading i - 3.
  static constexpr unsigned BOXES = 4;

  struct Box {
#if CLUSTER > 1
    ByteCounter counter;
#else
    ArrivalCounter counter;
#endif
    Letter letters[STRIPS];
  } boxes[BOXES];

  __device__ void open(const Place& place) {
    const bool opens = place.leads() && place.lane == 0;
#if CLUSTER > 1
#pragma unroll 1
    for (int i = 0; opens && i < BOXES; ++i) open_counter(&boxes[i].counter);
    cluster_arrive();
    cluster_wait();
#else
#pragma unroll 1
    for (int i = 0; opens && i < BOXES; ++i) open_counter(&boxes[i].counter, STRIPS * WARP);
    __syncthreads();
#endif
  }

  // Adds up the threads' sums, and gives the warp's letter to its whole team.
  __device__ void post(const Place& place, unsigned turn, const Letter& mine) {
    const Real sum = sum_for_each_quarter(mine.sums, place.lane);
    Box& box = boxes[turn % BOXES];
    Letter& letter = box.letters[place.strip];
#if CLUSTER > 1
    using Word = Access<sizeof(Real)>::Bits;
    if (place.leads() && place.lane == 0) expect_bytes(&box.counter, sizeof box.letters);
    // Eight lanes hold each sum, and they share out the blocks.
    repeat<(CLUSTER + 7) / 8>([&](int i) {
      const int block = 8 * i + place.lane % 8;
      if (block >= CLUSTER) return;
      send(reinterpret_cast<Word*>(&letter.sums[place.lane / 8]), bit_cast<Word>(sum), &box.counter, block);
      if (place.lane < 8) send(reinterpret_cast<Word*>(&letter.origin), bit_cast<Word>(mine.origin), &box.counter, block);
    });
#else
    if (place.lane % 8 == 0) letter.sums[place.lane / 8] = sum;
    if (place.lane == 0) letter.origin = mine.origin;
    count_arrival(&box.counter);
#endif
  }

  // Returns the letters of a turn.
  __device__ const Letter* collect(unsigned turn) {
    Box& box = boxes[turn % BOXES];
#if CLUSTER > 1
    await_bytes(&box.counter, turn / BOXES);
#else
    await_arrivals(&box.counter, turn / BOXES);
#endif
    return box.letters;
  }
};
