// Quantises one head, to the same bits as accel/_quant/codec.py. Fused multiply-adds must be off.
#pragma once

#include <cmath>

#include "tensor.h"

namespace accel {

// The fields of a `Format` and an `Encoding`. `bits` is 0 for a plain cache.
struct Encoding {
  Index bits, mantissa, bias, nan_code, top_exponent, is_unsigned, groups, is_per_token;
  double least, largest, largest_input, least_scale;
};

// For |x| < 2^22, the nearest integer, with ties to even.
ACCEL_INLINE int32_t nearest(float x) {
  return bit_cast<int32_t>(x + 0x1.8p23f) - bit_cast<int32_t>(0x1.8p23f);
}

// An integer that sorts as the float does, or back again. Integer reductions vectorise.
ACCEL_INLINE int32_t flip_order(int32_t bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); }

struct Range {
  float lowest, highest, largest_size;  // A NaN makes all three NaN.

  Range(const float* x, Index count) {
    int32_t low = INT32_MAX, high = INT32_MIN;
    for (Index i = 0; i < count; i++) {
      const int32_t key = flip_order(bit_cast<int32_t>(x[i]));
      low = std::min(low, key), high = std::max(high, key);
    }
    lowest = bit_cast<float>(flip_order(low)), highest = bit_cast<float>(flip_order(high));
    if (std::isnan(lowest) || std::isnan(highest)) lowest = highest = NAN;
    largest_size = std::max(std::abs(lowest), std::abs(highest));
  }
};

inline float rounded_to(Type type, float x) {
  return type == Type::kBf16 ? float(Bf16(x)) : type == Type::kFp16 ? float(Fp16(x)) : x;
}

// Coarse bf16 rounds down, or the shift could exceed every value.
inline float as_shift(Type type, float lowest) {
  if (type == Type::kFp16) return rounded_to(type, lowest);
  return bit_cast<float>((bit_cast<uint32_t>(lowest) + 0xFFFF * (lowest < 0)) & 0xFFFF0000);
}

// Finds and stores the scale of group number `group`, and divides the group by it.
inline void scale_group(const Encoding& e, const Tensor& scales, char* head_scales, Index group,
                        float* x, Index count) {
  const Range range(x, count);
  float pair[2] = {1, 0}, &scale = pair[0], &shift = pair[1];
  if (scales.type == Type::kE8m0) {
    const Index exponent = (bit_cast<int32_t>(range.largest_size) >> 23) - e.top_exponent;
    const E8m0 stored{uint8_t(std::isnan(range.largest_size) ? 255 : std::max<Index>(exponent, 0))};
    store(head_scales + group * scales.stride[3], stored);
    scale = float(stored);
  } else {
    if (e.is_unsigned) shift = as_shift(scales.type, range.lowest + 0.f);  // Never -0.
    const float span = e.is_unsigned ? range.highest - shift : range.largest_size;
    scale =
        rounded_to(scales.type, saturate(span * float(1 / e.largest), e.least_scale, kInfinity));
    const Index each = scales.type == Type::kFp32 ? 1 : 2;
    write_floats(scales.type, head_scales + group * each * scales.stride[3], scales.stride[3], each,
                 pair);
  }
  for (Index i = 0; i < count; i++) x[i] = (x[i] - shift) / scale;
}

inline void to_integer_codes(const float* x, Index count, uint8_t* __restrict codes) {
  for (Index i = 0; i < count; i++) codes[i] = x[i] != x[i] ? 0 : nearest(x[i]);
}

inline void to_float_codes(const Encoding& e, const float* x, Index count,
                           uint8_t* __restrict codes) {
  const uint32_t dropped = 23 - e.mantissa, rebias = (127 - e.bias) << e.mantissa;
  const uint32_t sign = 1 << (e.bits - 1), nan = e.nan_code;
  const float least_normal = std::ldexp(1.f, 1 - e.bias), steps = (1 << e.mantissa) / least_normal;
  for (Index i = 0; i < count; i++) {
    const float size = std::abs(x[i]);
    const uint32_t bits = bit_cast<uint32_t>(size), half = (1u << (dropped - 1)) - 1;
    const uint32_t normal = ((bits + half + (bits >> dropped & 1)) >> dropped) - rebias;
    const uint32_t magnitude =
        size < least_normal ? nearest(std::min(size, least_normal) * steps) : normal;
    const uint32_t code = magnitude | (bit_cast<int32_t>(x[i]) < 0 ? sign : 0);
    codes[i] = size != size ? nan : code == nan ? 0 : code;  // An fnuz format has no -0.
  }
}

// `x` and `codes` are scratch for a head, and `x` holds its values.
inline void encode(const Encoding& e, const Tensor& scales, char* head_scales, float* x, Index dim,
                   uint8_t* codes, char* target, Index stride) {
  const float limit = e.largest_input, least = e.least, largest = e.largest;
  for (Index i = 0; i < dim; i++) x[i] = saturate(x[i], -limit, limit);
  if (e.is_per_token) {
    const Index size = dim / e.groups;
    for (Index g = 0; g < e.groups; g++) scale_group(e, scales, head_scales, g, x + g * size, size);
  } else if (scales) {
    const float scale = load<float>(head_scales);
    for (Index i = 0; i < dim; i++) x[i] /= scale;
  }
  for (Index i = 0; i < dim; i++) x[i] = saturate(x[i], least, largest);
  e.mantissa ? to_float_codes(e, x, dim, codes) : to_integer_codes(x, dim, codes);
  if (e.bits == 8) {
    for_each_element<uint8_t>(stride, dim, [=](Index i, Index at) { target[at] = codes[i]; });
  } else {
    for_each_element<uint8_t>(stride, dim / 2, [=](Index i, Index at) {
      target[at] = codes[2 * i] | codes[2 * i + 1] << 4;
    });
  }
}

}  // namespace accel
