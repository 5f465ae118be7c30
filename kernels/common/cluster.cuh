// This combines one value per block across a cluster. Each block sends its own into the shared memory
// of all the others. Counting the bytes as they come, in place of a cluster-wide barrier, avoids
// a memory fence. With CLUSTER = 1 this does nothing at all, and compiles for any GPU.
#pragma once
#include "tile.cuh"

template <class Value>
struct Exchange {
#if CLUSTER > 1
  // Turns alternate between two inboxes, since a fast block may send its next value while a
  // slow one still reads the last.
  alignas(16) Value inbox[2][CLUSTER][TILE_WIDTH];
  ByteCounter counter[2];

  __device__ void open() {
    if (threadIdx.x == 0) {
      open_counter(&counter[0]);
      open_counter(&counter[1]);
    }
    cluster_arrive();
  }

  // Turns count from 0, and the block's threads must meet between one and the next.
  template <class Combine>
  __device__ Value combine(const Value& mine, Combine combine, int turn = 0) {
    using Word = typename Access<sizeof(Value) % 16 ? 4 : 16>::Bits;
    constexpr int WORDS = sizeof(Value) / sizeof(Word);
    auto& values = inbox[turn % 2];
    ByteCounter* const arrived = &counter[turn % 2];
    if (turn == 0) cluster_wait();  // Nothing is sent until every block has opened its counters.
    if (threadIdx.x == 0) expect_bytes(arrived, sizeof values);
    if (Tile::rank() < CLUSTER) {
      Word* const slot = reinterpret_cast<Word*>(&values[blockIdx.x % CLUSTER][Tile::lane()]);
      const auto words = bit_cast<Array<Word, WORDS>>(mine);
      repeat<WORDS>([&](int i) { send(slot + i, words[i], arrived, Tile::rank()); });
    }
    await_bytes(arrived, turn / 2);
    return combine_parts<CLUSTER, TILE_WIDTH>([&](int block) { return values[block][Tile::lane()]; }, combine);
  }
#else
  __device__ void open() {}

  template <class Combine>
  __device__ Value combine(const Value& mine, Combine, int = 0) { return mine; }
#endif
};
