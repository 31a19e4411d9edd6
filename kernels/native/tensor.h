// A tensor as Python describes it (see abi.py), and its conversion to and from fp32.
#pragma once

#include <algorithm>

#include "simd.h"

namespace accel {

using Index = int64_t;

constexpr Index cdiv(Index a, Index b) { return (a + b - 1) / b; }

// NaN passes through.
ACCEL_INLINE float saturate(float x, float low, float high) {
  return x < low ? low : x > high ? high : x;
}

enum class Type : Index {
  kAbsent,
  kBool,
  kInt32,
  kInt64,
  kFp64,
  kFp32,
  kBf16,
  kFp16,
  kE8m0,
  kE4m3,
  kE4m3Fnuz,
  kE5m2,
  kInt8,
  kUint4,
  kE2m1,
};

struct Tensor {
  Type type;
  Index stride[4];  // In bytes, and 0 along an axis that is broadcast.
  char* data;

  explicit operator bool() const { return type != Type::kAbsent; }

  char* at(Index i, Index j = 0, Index k = 0, Index l = 0) const {
    return data + (i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3]);
  }

  Index index(Index i, Index j = 0) const {
    return type == Type::kInt32 ? load<int32_t>(at(i, j)) : load<int64_t>(at(i, j));
  }
};

struct Bf16 {
  uint16_t bits;

  Bf16() = default;
  explicit Bf16(float x) {
    const uint32_t wide = bit_cast<uint32_t>(x);
    bits = x != x ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

struct Fp16 {
  uint16_t bits;

  Fp16() = default;
#if defined(__AVX2__)
  explicit Fp16(float x) : bits(_mm_cvtsi128_si32(_mm_cvtps_ph(_mm_set_ss(x), 0))) {}
  explicit operator float() const { return _cvtsh_ss(bits); }
#else
  explicit Fp16(float x) : bits(bit_cast<uint16_t>(static_cast<__fp16>(x))) {}
  explicit operator float() const { return bit_cast<__fp16>(bits); }
#endif
};

// 2^(byte - 127), or NaN for 255.
struct E8m0 {
  uint8_t byte;

  explicit operator float() const {
    const uint32_t is_subnormal_or_nan = (byte == 0) | (byte == 255);
    return bit_cast<float>(uint32_t{byte} << 23 | is_subnormal_or_nan << 22);
  }
};

// Calls `use` with a value of the C++ type for `type`, one of torch's four float dtypes.
template <class Use>
ACCEL_INLINE void with_float_type(Type type, Use use) {
  switch (type) {
    case Type::kFp64: return use(double{});
    case Type::kBf16: return use(Bf16{});
    case Type::kFp16: return use(Fp16{});
    default: return use(float{});
  }
}

// Calls `use(i, offset)` for `count` elements that lie `stride` bytes apart.
template <class T, class Use>
ACCEL_INLINE void for_each_element(Index stride, Index count, Use use) {
  if (stride == sizeof(T)) {  // The compiler vectorises this loop.
    for (Index i = 0; i < count; i++) use(i, i * sizeof(T));
  } else {
    for (Index i = 0; i < count; i++) use(i, i * stride);
  }
}

__attribute__((noinline)) inline void read_floats(Type type, const char* source, Index stride,
                                                  Index count, float* __restrict target) {
  with_float_type(type, [&](auto zero) {
    using T = decltype(zero);
    for_each_element<T>(stride, count,
                        [=](Index i, Index at) { target[i] = float(load<T>(source + at)); });
  });
}

inline float read_float(Type type, const char* source) {
  float x;
  read_floats(type, source, 0, 1, &x);
  return x;
}

__attribute__((noinline)) inline void write_floats(Type type, char* __restrict target, Index stride,
                                                   Index count, const float* source) {
  with_float_type(type, [&](auto zero) {
    using T = decltype(zero);
    for_each_element<T>(stride, count,
                        [=](Index i, Index at) { store(target + at, T(source[i])); });
  });
}

}  // namespace accel
