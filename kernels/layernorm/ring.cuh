// This brings row after row of x and dy to the threads of ring_backward.cu. Rows are whole vectors of
// 16 bytes.
//
// A *team* of warps shares a row: TEAM_WARPS of them in each block of a CLUSTER. A warp holds a *strip*
// of adjacent columns, the same in every row, so a team can have any number of warps. A block has
// TEAMS teams, and a *group* is a block or a cluster. Of G groups, group g takes rows g, g + G and so
// on, and deals them out to its teams.
//
// Each thread copies its own vectors of later rows into a ring of STAGES slots in shared memory.
// So loading needs no barrier among warps, and bytes in flight take no registers.
#pragma once
#include "../common/reduce.cuh"

using Wide = Vector<WIDE>;

constexpr int THREADS = TEAMS * TEAM_WARPS * WARP;
constexpr int STRIPS = CLUSTER * TEAM_WARPS;  // A row has this many strips.
constexpr int STRIDE = WARP * WIDE;           // A thread's vectors lie this many columns apart.
constexpr int STRIP = ITEMS * STRIDE;         // A strip has this many columns.

// This says which rows and columns are a thread's.
struct Place {
  int lane, warp, team;
  int strip;   // The warp holds this strip of its team's rows.
  int length;
  Real share;  // This is 1 / length.
  int first;   // The thread's first vector begins at this column.
  int group, groups;
  bool at_edge;  // Some of the thread's vectors lie past the row's end.

  __device__ explicit Place(int length) : length(length) {
    lane = threadIdx.x % WARP;
    // From a shuffle, the compiler learns that a warp never diverges over what follows from this.
    warp = __shfl_sync(0xffffffff, threadIdx.x / WARP, 0);
    team = TEAMS > 1 ? unsigned(warp) / TEAM_WARPS : 0;
    strip = blockIdx.x % CLUSTER * TEAM_WARPS + warp - team * TEAM_WARPS;
    group = blockIdx.x / CLUSTER;
    groups = gridDim.x / CLUSTER;
    first = in_register(strip * STRIP + lane * WIDE);
    at_edge = in_register(int(!holds(ITEMS - 1)));
    share = in_register(inverse(Real(length)));
  }

  __device__ bool leads() const { return warp == team * TEAM_WARPS; }  // It is its team's first warp in this block.
  __device__ int count_of(int strip) const { return max(min(STRIP, length - strip * STRIP), 0); }
  __device__ int column(int item) const { return first + item * STRIDE; }
  __device__ bool holds(int item) const { return column(item) < length; }

  __device__ Index first_row() const { return group + Index(team) * groups; }
  __device__ int turns(Index rows) const { return (rows - first_row() + TEAMS * groups - 1) / (TEAMS * groups); }
  __device__ Index first_element() const { return first_row() * length + first; }
  __device__ Index elements_per_turn() const { return Index(TEAMS * groups) * length; }

  // Loads this thread's vectors of a row-long array, with zeros past its end.
  __device__ Array<Wide, ITEMS> load(const T* array) const {
    return tabulate<ITEMS>([&](int i) { return holds(i) ? Wide::load_cached(array + column(i)) : Wide{}; });
  }

  // `to` is the address of the thread's first vector.
  __device__ void store(T* to, int item, Wide vector) const {
    if (holds(item)) vector.store(to + item * STRIDE);
  }
};

// This is a thread's view of its warp's strip in shared memory.
struct Strip {
  static constexpr int VECTORS = ITEMS * WARP;
  Wide* mine;

  __device__ Wide& operator[](int item) const { return mine[item * WARP]; }

  // Starts to copy the thread's vectors, of which the first is at `from`.
  __device__ void fetch(const Place& place, const T* from) const {
    repeat<ITEMS>([&](int i) { copy_async_if(place.holds(i), &mine[i * WARP], from + i * STRIDE); });
  }

  // Puts `value` in the columns past the row's end, so that the arithmetic needs no masks.
  __device__ void pad(const Place& place, T value) const {
    const auto padding = bit_cast<Wide>(tabulate<WIDE>([&](int) { return value; }));
    repeat<ITEMS>([&](int i) {
      if (!place.holds(i)) mine[i * WARP] = padding;
    });
  }
};

// A slot holds a warp's strips of one row, and a warp's ring is STAGES slots, end to end.
struct Slot {
  static constexpr int VECTORS = 2 * Strip::VECTORS;
  Strip x, dy;

  // `ring` is the thread's first vector in the first slot.
  __device__ Slot(Wide* ring, int stage) : x{ring + stage * VECTORS}, dy{x.mine + Strip::VECTORS} {}
};

__device__ inline Wide* ring_of(int warp) {
  extern __shared__ Wide rings[];
  return rings + warp * STAGES * Slot::VECTORS;
}
