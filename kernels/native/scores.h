// Turns one row's products with a tile of keys into softmax weights.
#pragma once

#include "schedule.h"

namespace accel {

struct Row {
  Index query, head;  // The query counts from its sequence's first.
  Index position;
  float slope;
  float unit;  // What a product of 1 stands for.
};

// The online softmax's state, beside a row's accumulator. The sum's lanes are joined at the end.
struct Softmax {
  Floats sum{};
  float max = -kInfinity;

  // Replaces scores with weights, and returns the factor for what has been summed so far.
  ACCEL_INLINE float step(Floats* scores) {
    Floats top = scores[0];
    ACCEL_UNROLL for (int i = 1; i < kTileVectors; i++) top = maximum(top, scores[i]);
    float rescale = 1;
    if (const float tile_max = max_of(top); tile_max > max) {
      rescale = exp_nonpositive(splat(max - tile_max))[0];
      max = tile_max;
    }
    const float shift = max == -kInfinity ? 0 : max;
    Floats tile_sum{};
    ACCEL_UNROLL for (int i = 0; i < kTileVectors; i++) {
      tile_sum += scores[i] = exp_nonpositive(scores[i] - shift);
    }
    sum = sum * rescale + tile_sum;
    return rescale;
  }
};

inline void hide_where_false(const char* keep, Index stride, Index first, Index end,
                             float* scores) {
  for (Index j = first; j < end; j++) {
    if (!keep[(j - first) * stride]) scores[j] = -kInfinity;
  }
}

inline void apply_bias(const AttentionCall& c, const Sequence& s, const Row& row, Index first,
                       Index count, float* scores) {
  const char* bias = c.bias.at(s.number, row.head, row.query, s.start + first);
  if (c.bias.type == Type::kBool) return hide_where_false(bias, c.bias.stride[3], 0, count, scores);
  float terms[kTile];
  read_floats(c.bias.type, bias, c.bias.stride[3], count, terms);
  for (Index j = 0; j < count; j++) scores[j] += terms[j];
}

inline void apply_draft_mask(const AttentionCall& c, const Sequence& s, const Row& row, Index first,
                             Index count, float* scores) {
  const Index first_draft = s.keys - s.queries - first, j = std::max<Index>(first_draft, 0);
  if (j >= count) return;
  const char* keep = c.draft_mask.at(s.number, row.query, j - first_draft);
  hide_where_false(keep, c.draft_mask.stride[2], j, count, scores);
}

// `x` holds the products with the `count` keys from `first`, and gets their scores.
ACCEL_INLINE void score(const AttentionCall& c, const Sequence& s, const Row& row, Index first,
                        Index count, Floats* x) {
  constexpr Floats kLane = lane_numbers(EachLane{});
  const float scale = c.scale, softcap = c.softcap;
  const Index position = row.position - first;
  ACCEL_UNROLL for (int i = 0; i < kTileVectors; i++) x[i] = x[i] * row.unit * scale;
  if (softcap) {
    for (int i = 0; i < kTileVectors; i++) x[i] = softcap * tanh(x[i] / softcap);
  }
  if (c.alibi_slopes) {
    for (int i = 0; i < kTileVectors; i++) {
      const Floats distance = float(position - i * kLanes) - kLane;
      x[i] -= row.slope * maximum(distance, -distance);
    }
  }
  if (c.bias) apply_bias(c, s, row, first, count, reinterpret_cast<float*>(x));
  if (c.draft_mask) apply_draft_mask(c, s, row, first, count, reinterpret_cast<float*>(x));

  const Index low = position - c.left, high = std::min(position + c.right + 1, count);
  if (low <= 0 && high == kTile) return;
  for (int i = 0; i < kTileVectors; i++) {
    const Floats j = kLane + float(i * kLanes);
    const Ints is_seen = (j >= float(low)) & (j < float(high));
    x[i] = is_seen ? x[i] : splat(-kInfinity);
  }
}

}  // namespace accel
