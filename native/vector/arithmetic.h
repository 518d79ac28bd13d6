// The instructions that treat each value of a register alone.

#ifndef JAXONEHOT_VECTOR_ARITHMETIC_H_
#define JAXONEHOT_VECTOR_ARITHMETIC_H_

#include "blocks.h"

namespace jaxonehot {
namespace {

using Words = VectorOf<uint32_t, kVectorLength>::Type;

// Some vectors of an instruction's first operand, and then of its result. They stay in the CPU's
// registers from one instruction to the next.
template <size_t kCount>
struct Accumulator {
  Words vectors[kCount];

  JAXONEHOT_INLINE void Read(const uint32_t* from) {
    JAXONEHOT_UNROLL
    for (size_t i = 0; i < kCount; ++i) {
      Words words;
      __builtin_memcpy(&words, from + i * kVectorLength, sizeof(words));
      vectors[i] = words;
    }
  }

  // Each vector repeats the number of the row that it is a part of.
  JAXONEHOT_INLINE void Broadcast(const uint32_t* numbers, const uint8_t* row_of_lanes) {
    JAXONEHOT_UNROLL
    for (size_t i = 0; i < kCount; ++i) {
      vectors[i] = Words{} + numbers[row_of_lanes[i * kVectorLength / kLanes]];
    }
  }

  JAXONEHOT_INLINE void Write(uint32_t* to) const {
    JAXONEHOT_UNROLL
    for (size_t i = 0; i < kCount; ++i) {
      const Words words = vectors[i];
      __builtin_memcpy(to + i * kVectorLength, &words, sizeof(words));
    }
  }

  // Sets each value to `function(value, index)`.
  template <typename Function>
  JAXONEHOT_INLINE void Map(Function function) {
    JAXONEHOT_UNROLL
    for (size_t i = 0; i < kCount; ++i) {
      vectors[i] = EachLane(vectors[i], [&](uint32_t value, size_t lane) {
        return function(value, i * kVectorLength + lane);
      });
    }
  }
};

// Sets each value to `function(value, b)`, with both read as `T`.
template <typename T, size_t kCount, typename Function>
JAXONEHOT_INLINE void Apply(Accumulator<kCount>& values, const uint32_t* b, Function function) {
  values.Map([&](uint32_t a, size_t i) {
    const auto result = function(__builtin_bit_cast(T, a), __builtin_bit_cast(T, b[i]));
    return __builtin_bit_cast(uint32_t, result);
  });
}

// Takes `b` where a value is false and `c` where it is true, as `lax.select_n` does.
template <size_t kCount>
JAXONEHOT_INLINE void Select(Accumulator<kCount>& values, const uint32_t* b, const uint32_t* c) {
  values.Map([&](uint32_t a, size_t i) {
    const uint32_t if_false = b[i];
    const uint32_t if_true = c[i];
    return a != 0 ? if_true : if_false;
  });
}

// The product is rounded, so this gives what a `mul` and an `add` would.
template <size_t kCount>
JAXONEHOT_INLINE void MulAdd(Accumulator<kCount>& values, const uint32_t* b, const uint32_t* c) {
  values.Map(
      [&](uint32_t a, size_t i) { return BitsOf(FloatOf(a) * FloatOf(b[i]) + FloatOf(c[i])); });
}

template <size_t kCount>
JAXONEHOT_INLINE void AddProduct(Accumulator<kCount>& values, const uint32_t* b,
                                 const uint32_t* c) {
  values.Map(
      [&](uint32_t a, size_t i) { return BitsOf(FloatOf(a) + FloatOf(b[i]) * FloatOf(c[i])); });
}

// Rounds each value to a 16-bit `Type`, with the noise of the counter `b + c`.
template <typename Type, size_t kCount>
JAXONEHOT_INLINE void RoundAtRandom(Accumulator<kCount>& values, const uint32_t* b,
                                    const uint32_t* c) {
  values.Map([&](uint32_t a, size_t i) { return Type::RoundedBy(a, Mixed(b[i] + c[i])); });
}

JAXONEHOT_INLINE uint32_t Flag(bool condition) { return condition ? 1 : 0; }

// Zeros and NaN stay as they are.
JAXONEHOT_INLINE float Sign(float x) {
  const float unless_positive = x < 0 ? -1.0F : x;
  return x > 0 ? 1.0F : unless_positive;
}

// XLA's conversion, which saturates and turns NaN into zero.
JAXONEHOT_INLINE int32_t ToInt(float x) {
  const bool fits = __builtin_fabsf(x) < 0x1p31F;
  int32_t value = static_cast<int32_t>(fits ? x : 0.0F);
  value = x >= 0x1p31F ? INT32_MAX : value;
  return x <= -0x1p31F ? INT32_MIN : value;
}

#define JAXONEHOT_CASE(name, T, value) \
  case Op::name:                       \
    return Apply<T>(values, second, [](T a, [[maybe_unused]] T b) { return value; })

template <size_t kCount>
JAXONEHOT_INLINE void Compute(Op op, Accumulator<kCount>& values, const uint32_t* second,
                              const uint32_t* third) {
  switch (op) {
    JAXONEHOT_CASE(add, float, a + b);
    JAXONEHOT_CASE(sub, float, a - b);
    JAXONEHOT_CASE(mul, float, (a * b));
    JAXONEHOT_CASE(div, float, a / b);
    JAXONEHOT_CASE(max, float, Maximum(a, b));
    JAXONEHOT_CASE(min, float, Minimum(a, b));
    JAXONEHOT_CASE(neg, float, -a);
    JAXONEHOT_CASE(abs, float, __builtin_fabsf(a));
    JAXONEHOT_CASE(sign, float, Sign(a));
    JAXONEHOT_CASE(sqrt, float, __builtin_sqrtf(a));
    JAXONEHOT_CASE(rsqrt, float, 1 / __builtin_sqrtf(a));
    JAXONEHOT_CASE(floor, float, __builtin_floorf(a));
    JAXONEHOT_CASE(ceil, float, __builtin_ceilf(a));
    JAXONEHOT_CASE(eq, float, Flag(a == b));
    JAXONEHOT_CASE(ne, float, Flag(a != b));
    JAXONEHOT_CASE(lt, float, Flag(a < b));
    JAXONEHOT_CASE(le, float, Flag(a <= b));
    JAXONEHOT_CASE(is_finite, uint32_t, Flag((a & ~kSignBit) < kInfinityBits));
    // Unsigned arithmetic wraps around, as XLA's signed arithmetic does.
    JAXONEHOT_CASE(int_add, uint32_t, a + b);
    JAXONEHOT_CASE(int_sub, uint32_t, a - b);
    JAXONEHOT_CASE(int_mul, uint32_t, (a * b));
    JAXONEHOT_CASE(int_max, int32_t, a > b ? a : b);
    JAXONEHOT_CASE(int_min, int32_t, a < b ? a : b);
    JAXONEHOT_CASE(int_eq, int32_t, Flag(a == b));
    JAXONEHOT_CASE(int_ne, int32_t, Flag(a != b));
    JAXONEHOT_CASE(int_lt, int32_t, Flag(a < b));
    JAXONEHOT_CASE(int_le, int32_t, Flag(a <= b));
    JAXONEHOT_CASE(int_and, uint32_t, (a & b));
    JAXONEHOT_CASE(int_or, uint32_t, a | b);
    JAXONEHOT_CASE(int_xor, uint32_t, a ^ b);
    JAXONEHOT_CASE(to_int, float, ToInt(a));
    JAXONEHOT_CASE(to_float, int32_t, static_cast<float>(a));
    JAXONEHOT_CASE(round_to_bfloat16, uint32_t, Bfloat16::Widen(Bfloat16::Narrow(a)));
    JAXONEHOT_CASE(round_to_float16, uint32_t, Float16::Widen(Float16::Narrow(a)));
    case Op::round_at_random_to_bfloat16:
      return RoundAtRandom<Bfloat16>(values, second, third);
    case Op::round_at_random_to_float16:
      return RoundAtRandom<Float16>(values, second, third);
    case Op::mul_add:
      return MulAdd(values, second, third);
    case Op::add_product:
      return AddProduct(values, second, third);
    case Op::select:
      return Select(values, second, third);
    default:
      return;  // `tile.h` runs the other instructions.
  }
}

#undef JAXONEHOT_CASE

}  // namespace
}  // namespace jaxonehot

#endif  // JAXONEHOT_VECTOR_ARITHMETIC_H_
