// The two inner loops: a few fp32 rows times a tile of stored rows, which are decoded in registers.
#pragma once

#include "decode.h"

namespace accel {

constexpr int kTile = 32;  // Stored rows in a tile: keys, values or a matmul's weight rows.
constexpr int kBlock = 4;  // The most fp32 rows that share one decoding of the tile.

struct Tile {
  const char* rows[kTile];       // From `count` on, any readable row.
  const char* ahead[kTile];      // The rows to prefetch while these are read.
  const float *scales, *shifts;  // Each is [kTile, groups].
  Index count, groups, group_steps;

  Index width() const { return groups * group_steps * kStep; }
};

template <class D>
ACCEL_INLINE Pair read_step(const Tile& tile, Index row, Index group, Index step) {
  const Index offset = step * (kStep * D::kBits / 8);
  __builtin_prefetch(tile.ahead[row] + offset, 0, 2);
  const Pair x = D::step(tile.rows[row] + offset);
  const Index at = row * tile.groups + group;
  if constexpr (D::kShifted) {
    const float scale = tile.scales[at], shift = tile.shifts[at];
    return {x.first * scale + shift, x.second * scale + shift};
  } else if constexpr (D::kScaled) {
    return {x.first * tile.scales[at], x.second * tile.scales[at]};
  } else {
    return x;
  }
}

// products[r, j] = x[r, :] . tile[j, :], with x [Rows, width] and products [Rows, kTile].
template <class D, int Rows>
void multiply_transposed(const Tile& tile, const float* x, float* products) {
  constexpr int kColumns = kRegisters > 16 || Rows <= 2 ? 4 : 2;  // Sums fill half the registers.
  const Index width = tile.width();
  for (Index first = 0; first < tile.count; first += kColumns) {
    Floats sums[Rows * kColumns];
    ACCEL_UNROLL for (Floats& sum : sums) sum = Floats{};
    for (Index group = 0, step = 0; group < tile.groups; group++) {
      for (const Index end = step + tile.group_steps; step < end; step++) {
        ACCEL_UNROLL for (int j = 0; j < kColumns; j++) {
          const Pair y = read_step<D>(tile, first + j, group, step);
          ACCEL_UNROLL for (int r = 0; r < Rows; r++) {
            const float* own = x + r * width + step * kStep;
            sums[r * kColumns + j] += y.first * load<Floats>(own);
            sums[r * kColumns + j] += y.second * load<Floats>(own + kLanes);
          }
        }
      }
    }
    sum_each<Rows * kColumns>(sums);
    ACCEL_UNROLL for (int r = 0; r < Rows; r++) {
      const Floats own = sums[r * kColumns / kLanes];
      const char* lanes = reinterpret_cast<const char*>(&own) + 4 * (r * kColumns % kLanes);
      std::memcpy(products + r * kTile + first, lanes, 4 * kColumns);
    }
  }
}

// acc[r, :] = acc[r, :] * rescale[r] + weights[r, :] @ tile. The tile is summed apart from `acc`,
// so that rounding errors grow with the number of tiles and not of keys.
template <class D, int Rows>
void accumulate(const Tile& tile, const float* weights, const float* rescale, float* acc) {
  const Index width = tile.width();
  for (Index group = 0, step = 0; group < tile.groups; group++) {
    for (const Index end = step + tile.group_steps; step < end; step++) {
      Pair sums[Rows];
      ACCEL_UNROLL for (Pair& sum : sums) sum = Pair{};
      for (Index j = 0; j < tile.count; j++) {
        const Pair y = read_step<D>(tile, j, group, step);
        ACCEL_UNROLL for (int r = 0; r < Rows; r++) {
          sums[r].first += y.first * weights[r * kTile + j];
          sums[r].second += y.second * weights[r * kTile + j];
        }
      }
      ACCEL_UNROLL for (int r = 0; r < Rows; r++) {
        float* own = acc + r * width + step * kStep;
        store(own, load<Floats>(own) * rescale[r] + sums[r].first);
        store(own + kLanes, load<Floats>(own + kLanes) * rescale[r] + sums[r].second);
      }
    }
  }
}

// The same two loops, for any number of rows.
template <class D>
void multiply_transposed(const Tile& tile, Index rows, const float* x, float* products) {
  constexpr void (*kLoops[kBlock])(const Tile&, const float*, float*) = {
      multiply_transposed<D, 1>, multiply_transposed<D, 2>, multiply_transposed<D, 3>,
      multiply_transposed<D, 4>};
  for (Index r = 0; r < rows; r += kBlock) {
    kLoops[std::min<Index>(rows - r, kBlock) - 1](tile, x + r * tile.width(), products + r * kTile);
  }
}

template <class D>
void accumulate(const Tile& tile, Index rows, const float* weights, const float* rescale,
                float* acc) {
  constexpr void (*kLoops[kBlock])(const Tile&, const float*, const float*, float*) = {
      accumulate<D, 1>, accumulate<D, 2>, accumulate<D, 3>, accumulate<D, 4>};
  for (Index r = 0; r < rows; r += kBlock) {
    kLoops[std::min<Index>(rows - r, kBlock) - 1](tile, weights + r * kTile, rescale + r,
                                                  acc + r * tile.width());
  }
}

}  // namespace accel
