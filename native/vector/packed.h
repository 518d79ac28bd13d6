// Adding up rows of 8- or 4-bit codes. `jaxonehot/_kernels/packed.py` describes their layout.

#ifndef JAXONEHOT_VECTOR_PACKED_H_
#define JAXONEHOT_VECTOR_PACKED_H_

#include "row.h"

namespace jaxonehot {
namespace {

JAXONEHOT_INLINE uint32_t WordAt(const uint8_t* bytes) {
  return bytes[0] | (uint32_t{bytes[1]} << 8) | (uint32_t{bytes[2]} << 16) |
         (uint32_t{bytes[3]} << 24);
}

// What turns the codes of one row into its numbers, times a weight.
template <int kBits>
class Decoder {
 public:
  // The scale has three bytes, so its word starts at the last byte of the codes.
  JAXONEHOT_INLINE Decoder(const uint8_t* end_of_codes, float weight)
      : scale_(weight * FloatOf(WordAt(end_of_codes - 1) & ~0xFFU)),
        offset_(weight * FloatOf(WordAt(end_of_codes + 3))) {}

  JAXONEHOT_INLINE float operator()(int32_t code) const {
    return static_cast<float>(code - (1 << (kBits - 1))) * scale_ + offset_;
  }

 private:
  float scale_;
  float offset_;
};

JAXONEHOT_INLINE void AddRowOf8Bits(const uint8_t* codes, size_t width, float weight, float* sum) {
  const Decoder<8> decode(codes + width, weight);
  ForEach(width, [&](size_t i) { sum[i] += decode(codes[i]); });
}

JAXONEHOT_INLINE void AddRowOf4Bits(const uint8_t* codes, size_t width, float weight, float* sum) {
  const size_t half = (width + 1) / 2;
  const Decoder<4> decode(codes + half, weight);
  ForEach(half, [&](size_t i) { sum[i] += decode(codes[i] & 0xF); });
  ForEach(width - half, [&](size_t i) { sum[half + i] += decode(codes[i] >> 4); });
}

}  // namespace
}  // namespace jaxonehot

#endif  // JAXONEHOT_VECTOR_PACKED_H_
