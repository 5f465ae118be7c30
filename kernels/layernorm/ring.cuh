// This brings row after row of x and dy to the threads of ring_backward.cu.
//
// A *team* of warps shares a row: TEAM_WARPS of them in each block of a CLUSTER. A warp holds a *strip*
// of adjacent columns, the same in every row, so a team can have any number of warps. A block has
// TEAMS teams, and a *group* is a block or a cluster. Of G groups, group g takes rows g, g + G and so
// on, and deals them out to its teams.
//
// Each thread copies its own vectors of later rows into a ring of STAGES slots in shared memory.
// So loading needs no barrier among warps, and bytes in flight take no registers.
//
// Vectors are those of dx, which starts on a boundary of 16 bytes. With RAGGED, its rows do not.
// The host then makes G a multiple of their period, so that all of a group's rows start alike, and
// the group shifts its columns once. x and dy start X_PHASE and DY_PHASE elements past a boundary.
#pragma once
#include "../common/reduce.cuh"

using Wide = Vector<WIDE>;

constexpr int THREADS = TEAMS * TEAM_WARPS * WARP;
constexpr int STRIPS = CLUSTER * TEAM_WARPS;  // A row has this many strips.
constexpr int STRIDE = WARP * WIDE;      // A thread's vectors lie this many columns apart.
constexpr int STRIP = ITEMS * STRIDE;    // A strip has this many columns.

// This says which rows and columns are a thread's.
struct Place {
  int lane, warp, team;
  int strip;   // The warp holds this strip of its team's rows.
  int length;
  Real share;  // This is 1 / length.
  int shift;   // The first strip begins this many columns before its row does.
  int first;   // The thread's first vector begins at this column.
  int group, groups;
  bool at_edge;  // Some of the thread's columns lie outside the row.

  __device__ explicit Place(int length) : length(length) {
    lane = threadIdx.x % WARP;
    // From a shuffle, the compiler learns that a warp never diverges over what follows from this.
    warp = __shfl_sync(0xffffffff, threadIdx.x / WARP, 0);
    team = TEAMS > 1 ? unsigned(warp) / TEAM_WARPS : 0;
    strip = blockIdx.x % CLUSTER * TEAM_WARPS + warp - team * TEAM_WARPS;
    group = blockIdx.x / CLUSTER;
    groups = gridDim.x / CLUSTER;
    shift = RAGGED ? unsigned(group) * length % WIDE : 0;
    first = in_register(start_of(strip) + lane * WIDE);
    at_edge = in_register(int(!holds_all(0) || !holds_all(ITEMS - 1)));
    share = in_register(inverse(Real(length)));
  }

  __device__ bool leads() const { return warp == team * TEAM_WARPS; }  // It is its team's first warp in this block.
  __device__ int start_of(int strip) const { return strip * STRIP - shift; }
  __device__ int count_of(int strip) const { return max(min(start_of(strip + 1), length) - max(start_of(strip), 0), 0); }

  __device__ int column(int item) const { return first + item * STRIDE; }
  __device__ bool in_row(int column) const { return unsigned(column) < unsigned(length); }
  __device__ bool holds_all(int item) const { return (!RAGGED || item > 0 || first >= 0) && column(item) + WIDE <= length; }
  __device__ bool holds_some(int item) const { return column(item) < length; }

  __device__ Index first_row(int team) const { return group + Index(team) * groups; }
  __device__ int turns(int team, Index rows) const {
    return (rows - first_row(team) + TEAMS * groups - 1) / (TEAMS * groups);
  }
  __device__ Index first_element() const { return first_row(team) * length + first; }
  __device__ Index elements_per_turn() const { return Index(TEAMS * groups) * length; }

  // Loads this thread's vectors of a row-long array, with zeros outside the row.
  __device__ Array<Wide, ITEMS> load(const T* array) const {
    return tabulate<ITEMS>([&](int i) {
      const T* const from = array + column(i);
      if (!holds_some(i)) return Wide{};
      return holds_all(i) && phase_of(from) == 0 ? Wide::load_cached(from) : Wide::load_between(from, array, array + length);
    });
  }

  // Stores as much of a vector as lies in the row. `to` is the address of the thread's first.
  __device__ void store(T* to, int item, Wide vector) const {
    if (holds_all(item)) {
      vector.store(to + item * STRIDE);
    } else if (RAGGED && holds_some(item)) {
      const auto elements = bit_cast<Array<T, WIDE>>(vector);
      repeat<WIDE>([&](int e) {
        if (in_row(column(item) + e)) to[item * STRIDE + e] = elements[e];
      });
    }
  }
};

// This is a thread's view of its warp's strip in shared memory, for an array that starts PHASE
// elements past a boundary.
template <int PHASE>
struct Strip {
  // Out of phase, a strip reaches into one vector more, which the first lane copies.
  static constexpr int VECTORS = ITEMS * WARP + (PHASE > 0);
  static constexpr int COPIES = ITEMS + (PHASE > 0);
  Wide* mine;

  __device__ Wide& operator[](int item) const { return mine[item * WARP]; }
  __device__ T* elements() const { return reinterpret_cast<T*>(mine); }

  // Starts to copy the aligned vectors that cover the strip. `at` is the thread's first element.
  __device__ void fetch(const Place& place, const T* array, Index at) const {
    repeat<COPIES>([&](int i) { copy_async_if(needs(place, i), &mine[i * WARP], array + at - PHASE + i * STRIDE); });
  }

  // Does the same where such a vector may jut out of the array.
  __device__ void fetch_within(const Place& place, const T* array, Index at, Index size) const {
#pragma unroll 1
    for (int i = 0; i < COPIES; ++i) {
      const T* const from = array + at - PHASE + i * STRIDE;
      if (!needs(place, i)) continue;
      if (from >= array && from + WIDE <= array + size) copy_async(&mine[i * WARP], from);
      else mine[i * WARP] = Wide::load_between(from, array, array + size);
    }
  }

  __device__ static bool needs(const Place& place, int copy) {
    const int column = place.column(copy) - PHASE;
    return column < place.length && (!PHASE || column + WIDE > 0) && (copy < ITEMS || place.lane == 0);
  }

  // Moves the elements that have arrived to their own threads' vectors.
  __device__ void line_up() const {
    if constexpr (PHASE > 0) {
      __syncwarp();
      repeat<ITEMS>([&](int i) {
        const Wide lined_up = Wide::straddling(mine[i * WARP], mine[i * WARP + 1], PHASE);
        __syncwarp();
        mine[i * WARP] = lined_up;
      });
    }
  }

  // Puts `value` in the columns outside the row, so that the arithmetic needs no masks.
  __device__ void pad(const Place& place, T value) const {
    const auto padding = bit_cast<Wide>(tabulate<WIDE>([&](int) { return value; }));
    repeat<ITEMS>([&](int i) {
      if (!place.holds_some(i)) mine[i * WARP] = padding;
    });
    if constexpr (RAGGED) {
      // Only the vectors at a row's two ends are partly inside it.
#pragma unroll 1
      for (int e = 0; e < -place.first; ++e) elements()[e] = value;
      const int end = place.length - place.first;
      if (end <= 0 || end >= STRIP || end % STRIDE >= WIDE) return;
#pragma unroll 1
      for (int e = end; e % WIDE; ++e) elements()[e] = value;
    }
  }
};

// A slot holds a warp's strips of one row, and a warp's ring is STAGES slots, end to end.
struct Slot {
  static constexpr int VECTORS = Strip<X_PHASE>::VECTORS + Strip<DY_PHASE>::VECTORS;
  Strip<X_PHASE> x;
  Strip<DY_PHASE> dy;

  // `ring` is the thread's first vector in the first slot.
  __device__ Slot(Wide* ring, int stage) : x{ring + stage * VECTORS}, dy{x.mine + Strip<X_PHASE>::VECTORS} {}
};

__device__ inline Wide* ring_of(int warp) {
  extern __shared__ Wide rings[];
  return rings + warp * STAGES * Slot::VECTORS;
}
