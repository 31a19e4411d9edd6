// Vectors in the compiler's own types. Only the five primitives below name an instruction set.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "accel's CPU kernels need AVX2, AVX-512 or NEON"
#endif

#define ACCEL_INLINE inline __attribute__((always_inline))
#define ACCEL_UNROLL _Pragma("GCC unroll 16")

namespace accel {

#if defined(__AVX512BW__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 32;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();

// Neither needs an aligned address.
template <class T>
ACCEL_INLINE T load(const void* address) {
  T x;
  std::memcpy(&x, address, sizeof x);
  return x;
}

template <class T>
ACCEL_INLINE void store(void* address, T x) {
  std::memcpy(address, &x, sizeof x);
}

template <class To, class From>
ACCEL_INLINE To bit_cast(From x) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&x);
}

ACCEL_INLINE Floats splat(float x) { return x - Floats{}; }
ACCEL_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
ACCEL_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

alignas(64) inline constexpr float kE2m1[16] = {0,     0.5f,  1,  1.5f,  2,  3,  4,  6,
                                                -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};

// load_bytes:       kLanes bytes, zero-extended.
// load_int8:        kLanes bytes, sign-extended.
// load_int8_shorts: 2 * kLanes bytes, sign-extended to 16 bits.
// load_fp16:        kLanes fp16 values.
// e2m1_value:       the value of each lane's lowest four bits.
#if defined(__AVX512BW__)
// The masked forms compile to the plain instructions, about which GCC 12's own header warns.
ACCEL_INLINE Words load_bytes(const void* p) {
  return (Words)_mm512_maskz_cvtepu8_epi32(0xFFFF, load<__m128i>(p));
}
ACCEL_INLINE Ints load_int8(const void* p) {
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xFFFF, load<__m128i>(p));
}
ACCEL_INLINE Shorts load_int8_shorts(const void* p) {
  return (Shorts)_mm512_cvtepi8_epi16(load<__m256i>(p));
}
ACCEL_INLINE Floats load_fp16(const void* p) {
  return _mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(p));
}
ACCEL_INLINE Floats e2m1_value(Words x) {
  return _mm512_maskz_permutexvar_ps(0xFFFF, (__m512i)x, load<Floats>(kE2m1));
}
#elif defined(__AVX2__)
ACCEL_INLINE Words load_bytes(const void* p) {
  return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i_u*>(p)));
}
ACCEL_INLINE Ints load_int8(const void* p) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i_u*>(p)));
}
ACCEL_INLINE Shorts load_int8_shorts(const void* p) {
  return (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(p));
}
ACCEL_INLINE Floats load_fp16(const void* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }
ACCEL_INLINE Floats e2m1_value(Words x) {
  // XOR with x << 28 sets the sign. The table is XORed beforehand with the three other bits.
  const Words table = load<Words>(kE2m1) ^ (Words{0, 1, 2, 3, 4, 5, 6, 7} << 28);
  return (Floats)((Words)_mm256_permutevar8x32_ps((Floats)table, (__m256i)x) ^ (x << 28));
}
#else
ACCEL_INLINE Words load_bytes(const void* p) {
  return (Words)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(p)))));
}
ACCEL_INLINE Ints load_int8(const void* p) {
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(p)))));
}
ACCEL_INLINE Shorts load_int8_shorts(const void* p) { return (Shorts)vmovl_s8(load<int8x8_t>(p)); }
ACCEL_INLINE Floats load_fp16(const void* p) { return (Floats)vcvt_f32_f16(load<float16x4_t>(p)); }
ACCEL_INLINE Floats e2m1_value(Words x) {
  const Words bytes = (x & 15) * 0x04040404 + 0x03020100;
  return (Floats)vqtbl4q_u8(load<uint8x16x4_t>(kE2m1), (uint8x16_t)bytes);
}
#endif

using EachLane = std::make_integer_sequence<int, kLanes>;

template <int... Lane>
constexpr Floats lane_numbers(std::integer_sequence<int, Lane...>) {
  return Floats{Lane...};
}

// Within each span of lanes, takes every other unit of `a` and then of `b`.
template <int Unit, int Span, int Parity, int... Lane>
ACCEL_INLINE Floats alternate(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
  constexpr auto source = [](int lane) {
    const int within = lane % (Span / 2), side = lane % Span / (Span / 2);
    return side * kLanes + lane / Span * Span + (within / Unit * 2 + Parity) * Unit + within % Unit;
  };
#if defined(__clang__)
  return __builtin_shufflevector(a, b, source(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{source(Lane)...});
#endif
}

// Reduces N vectors at once, in a tree that halves their number at each level. Afterwards the
// first N floats at `x` are the results. The first two levels stay within 128 bits, which is cheap.
template <int N, int Level = 1, class Combine>
ACCEL_INLINE void reduce_each(Floats* x, Combine combine) {
  if constexpr (Level < kLanes) {
    constexpr int kUnit = Level < 4 ? 1 : 4, kSpan = Level < 4 ? 4 : kLanes;
    ACCEL_UNROLL for (int i = 0; i < N; i += 2) {
      const Floats a = x[i], b = x[i + 1 < N ? i + 1 : i];
      x[i / 2] = combine(alternate<kUnit, kSpan, 0>(a, b, EachLane{}),
                         alternate<kUnit, kSpan, 1>(a, b, EachLane{}));
    }
    reduce_each<(N + 1) / 2, 2 * Level>(x, combine);
  }
}

template <int N>
ACCEL_INLINE void sum_each(Floats* x) {
  reduce_each<N>(x, [](Floats a, Floats b) { return a + b; });
}

ACCEL_INLINE float sum_of(Floats x) {
  sum_each<1>(&x);
  return x[0];
}

ACCEL_INLINE float max_of(Floats x) {
  reduce_each<1>(&x, [](Floats a, Floats b) { return maximum(a, b); });
  return x[0];
}

// e^x = power * (1 + rest), for x <= 0. Below e^-64 both are 0, or later products would
// be subnormal, which is many times slower.
struct Exponential {
  Floats power, rest;

  ACCEL_INLINE explicit Exponential(Floats x) {
    constexpr float kRounder = 0x1.8p23f + 127;  // Adding it leaves a biased exponent in the bits.
    const Floats rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
    const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // n * ln 2, in two exact parts.
    const Floats tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    const Ints is_tiny = x < -64.f;
    power = is_tiny ? Floats{} : (Floats)((Words)rounded << 23);
    rest = is_tiny ? Floats{} : r + r * r * (0.5f + r * (1.f / 6 + r * tail));
  }
};

ACCEL_INLINE Floats exp_nonpositive(Floats x) {
  const Exponential e(x);
  return e.power * e.rest + e.power;
}

// It goes through e^x - 1, which keeps small inputs accurate under a large soft cap.
ACCEL_INLINE Floats tanh(Floats x) {
  const Words sign = (Words)x & 0x80000000;
  const Exponential e(-2.f * (Floats)((Words)x ^ sign));
  const Floats expm1 = e.power * e.rest + (e.power - 1.f);
  return (Floats)(((Words)(expm1 / (2.f + expm1)) & 0x7FFFFFFF) | sign);
}

}  // namespace accel
