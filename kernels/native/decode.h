// Each stored type's decoder. A *step* is the 2 * kLanes elements that one call decodes.
#pragma once

#include "tensor.h"

namespace accel {

constexpr int kStep = 2 * kLanes;

// A step's two vectors: its halves, or for an interleaved type its even and its odd elements.
// The other operand is permuted to match, so that nothing is shuffled in a loop.
struct Pair {
  Floats first, second;
};

template <int Bits, bool Interleaved = false, int Unit = 1>
struct Decoder {
  static constexpr int kBits = Bits;
  static constexpr bool kInterleaved = Interleaved;
  static constexpr float kUnit = Unit;  // A decoded 1 stands for this, which results are scaled by.
  static constexpr bool kScaled = false, kShifted = false;
};

// These two make the loops apply each group's scale, or its scale and shift, to the decoded codes.
template <class D>
struct Scaled : D {
  static constexpr bool kScaled = true;
};

template <class D>
struct Shifted : Scaled<D> {
  static constexpr bool kShifted = true;
};

ACCEL_INLINE Pair load_fp16_pair(const void* p) {
  return {load_fp16(p), load_fp16(static_cast<const char*>(p) + 2 * kLanes)};
}

struct DecodeFp32 : Decoder<32> {
  ACCEL_INLINE static Pair step(const char* p) {
    return {load<Floats>(p), load<Floats>(p + sizeof(Floats))};
  }
};

struct DecodeBf16 : Decoder<16, true> {
  ACCEL_INLINE static Pair step(const char* p) {
    const Words x = load<Words>(p);
    return {(Floats)(x << 16), (Floats)(x & 0xFFFF0000)};
  }
};

struct DecodeFp16 : Decoder<16> {
  ACCEL_INLINE static Pair step(const char* p) { return load_fp16_pair(p); }
};

// An fp8 code is shifted into the fields of an fp16, which also converts its subnormals.
struct DecodeE5m2 : Decoder<8> {
  ACCEL_INLINE static Pair step(const char* p) {
    const Shorts x = load_int8_shorts(p) << 8;
    return load_fp16_pair(&x);
  }
};

struct DecodeE4m3 : Decoder<8, false, 256> {
  ACCEL_INLINE static Pair step(const char* p) {
    // Bit 14 holds a copy of the sign. XOR clears it, unless NaN's seven ones carry into it.
    const Shorts shifted = load_int8_shorts(p) << 7, x = shifted ^ ((shifted + 0x80) & 0x4000);
    return load_fp16_pair(&x);
  }
};

struct DecodeE4m3Fnuz : Decoder<8, false, 128> {
  ACCEL_INLINE static Pair step(const char* p) {
    const Shorts codes = load_int8_shorts(p), is_nan = (Shorts)(codes == 0xFF80);
    const Shorts x = (codes << 7 & 0xBFFF) | is_nan;
    return load_fp16_pair(&x);
  }
};

struct DecodeInt8 : Decoder<8> {
  ACCEL_INLINE static Pair step(const char* p) {
    return {to_floats(load_int8(p)), to_floats(load_int8(p + kLanes))};
  }
};

struct DecodeUint4 : Decoder<4, true> {
  ACCEL_INLINE static Pair step(const char* p) {
    const Words x = load_bytes(p);
    return {to_floats((Ints)(x & 15)), to_floats((Ints)(x >> 4))};
  }
};

struct DecodeE2m1 : Decoder<4, true> {
  ACCEL_INLINE static Pair step(const char* p) {
    const Words x = load_bytes(p);
    return {e2m1_value(x), e2m1_value(x >> 4)};
  }
};

// Calls `use` with a cache's decoder. A lone scale is cheaper to apply to the scores or the
// weights.
template <class Use>
void with_decoder(Type type, bool has_shift, Use use) {
  switch (type) {
    case Type::kBf16: return use(DecodeBf16{});
    case Type::kFp16: return use(DecodeFp16{});
    case Type::kE5m2: return use(DecodeE5m2{});
    case Type::kE4m3: return has_shift ? use(Shifted<DecodeE4m3>{}) : use(DecodeE4m3{});
    case Type::kE4m3Fnuz: return has_shift ? use(Shifted<DecodeE4m3Fnuz>{}) : use(DecodeE4m3Fnuz{});
    case Type::kInt8: return use(DecodeInt8{});
    case Type::kUint4: return use(Shifted<DecodeUint4>{});
    case Type::kE2m1: return use(Scaled<DecodeE2m1>{});
    default: return use(DecodeFp32{});
  }
}

// Where element `i` of a row lands once it is decoded.
constexpr Index decoded_position(Index i, bool is_interleaved) {
  return is_interleaved ? i / kStep * kStep + i % 2 * kLanes + i % kStep / 2 : i;
}

}  // namespace accel
