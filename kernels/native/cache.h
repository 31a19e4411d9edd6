// Presents the keys or the values of any cache as tiles.
#pragma once

#include "products.h"
#include "runtime.h"

namespace accel {

constexpr int kTileVectors = kTile / kLanes;

// A token's index on a cache's first two axes.
struct Place {
  Index outer, slot;
};

// One cache, K or V. Each group of a head is padded to whole steps, and `position` says where an
// element then lies in a row of queries or of results.
struct Cache {
  const Tensor &codes, &scales;
  Index dim, groups, group_steps, width, group_bytes, step_bytes, item_bytes;
  bool needs_copy, defers_scale;
  float unit;
  std::vector<int32_t> position;
  void (*multiply_transposed)(const Tile&, Index, const float*, float*);
  void (*accumulate)(const Tile&, Index, const float*, const float*, float*);

  Cache(const Tensor& codes, const Tensor& scales, Index dim, Index groups)
      : codes(codes), scales(scales), dim(dim), groups(groups), position(dim) {
    Index bits = 0;
    bool is_interleaved = false;
    with_decoder(codes.type, has_shift(), [&](auto decoder) {
      using D = decltype(decoder);
      bits = D::kBits, is_interleaved = D::kInterleaved, unit = D::kUnit;
      defers_scale = scales && !D::kScaled;
      multiply_transposed = accel::multiply_transposed<D>, accumulate = accel::accumulate<D>;
    });
    const Index size = dim / groups;
    group_steps = cdiv(size, kStep), width = groups * group_steps * kStep;
    group_bytes = size * bits / 8, step_bytes = kStep * bits / 8, item_bytes = cdiv(bits, 8);
    needs_copy = width != dim || codes.stride[3] != item_bytes;
    for (Index group = 0; group < groups; group++) {
      for (Index i = 0; i < size; i++) {
        position[group * size + i] =
            decoded_position(group * group_steps * kStep + i, is_interleaved);
      }
    }
  }

  bool has_shift() const { return scales.type == Type::kBf16 || scales.type == Type::kFp16; }
  Index padded_row_bytes() const { return groups * group_steps * step_bytes; }
};

// One thread's view of a cache. `seek` takes a tile's tokens, and `tile` then gives each head's.
class Reader {
 public:
  explicit Reader(const Cache& cache)
      : cache_(cache),
        scales_(kTile * cache.groups),
        shifts_(kTile * cache.groups),
        copies_(cache.needs_copy ? kTile * cache.padded_row_bytes() : 0),
        tile_{{}, {}, scales_.data(), shifts_.data(), 0, cache.groups, cache.group_steps} {}

  // `places` and `next` hold kTile tokens each: this tile's, and those to prefetch.
  void seek(const Place* places, Index count, const Place* next) {
    const Tensor &codes = cache_.codes, &scales = cache_.scales;
    tile_.count = count;
    for (Index j = 0; j < kTile; j++) {
      tokens_[j] = codes.at(places[j].outer, places[j].slot);
      next_tokens_[j] = codes.at(next[j].outer, next[j].slot);
      if (!scales) continue;
      token_scales_[j] = scales.at(places[j].outer, places[j].slot);
      __builtin_prefetch(scales.at(next[j].outer, next[j].slot), 0, 2);
    }
  }

  // Multiplies a row of scores or weights by the last tile's scales, unless the loops apply them.
  ACCEL_INLINE void apply_deferred_scales(Floats* x) const {
    if (!cache_.defers_scale) return;
    ACCEL_UNROLL for (int i = 0; i < kTileVectors; i++) x[i] *= load<Floats>(&scales_[i * kLanes]);
  }

  const Tile& tile(Index head) {
    const Index offset = head * cache_.codes.stride[2];
    for (Index j = 0; j < kTile; j++) {
      tile_.rows[j] = tokens_[j] + offset, tile_.ahead[j] = next_tokens_[j] + offset;
    }
    if (cache_.needs_copy) copy_rows();
    switch (cache_.scales.type) {
      case Type::kFp32: read_scales<float>(head); break;
      case Type::kBf16: read_scales<Bf16>(head); break;
      case Type::kFp16: read_scales<Fp16>(head); break;
      case Type::kE8m0: read_scales<E8m0>(head); break;
      default: break;
    }
    return tile_;
  }

 private:
  // A 16-bit scale is followed by its shift.
  template <class T>
  void read_scales(Index head) {
    constexpr bool kHasShift = sizeof(T) == 2;
    const Index groups = cache_.groups, stride = cache_.scales.stride[3];
    const float per_unit = 1 / cache_.unit;
    for (Index group = 0; group < groups; group++) {
      const Index offset = head * cache_.scales.stride[2] + group * (1 + kHasShift) * stride;
      for (Index j = 0; j < kTile; j++) {
        const char* own = token_scales_[j] + offset;
        scales_[j * groups + group] = float(load<T>(own));
        if constexpr (kHasShift)
          shifts_[j * groups + group] = float(load<T>(own + stride)) * per_unit;
      }
    }
  }

  // Rows that are strided, or that end within a step, are copied to where they can be read whole.
  void copy_rows() {
    const Index stride = cache_.codes.stride[3], item = cache_.item_bytes;
    const Index items = cache_.group_bytes / item, padded = cache_.group_steps * cache_.step_bytes;
    for (Index j = 0; j < kTile; j++) {
      const char* source = tile_.rows[j];
      char* target = &copies_[j * cache_.padded_row_bytes()];
      tile_.rows[j] = target;
      for (Index group = 0; j < tile_.count && group < cache_.groups; group++) {
        if (stride == item) {
          std::memcpy(target, source, items * item);
        } else {
          for (Index i = 0; i < items; i++)
            std::memcpy(target + i * item, source + i * stride, item);
        }
        source += items * stride, target += padded;
      }
    }
  }

  const Cache& cache_;
  const char *tokens_[kTile], *next_tokens_[kTile], *token_scales_[kTile];
  Buffer<float> scales_, shifts_;
  std::vector<char> copies_;  // The padding stays zero.
  Tile tile_;
};

}  // namespace accel
