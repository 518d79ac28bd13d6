// Summing the rows of bags.

#ifndef JAXONEHOT_VECTOR_POOL_H_
#define JAXONEHOT_VECTOR_POOL_H_

#include "packed.h"
#include "row.h"

namespace jaxonehot {
namespace {

// How many ids ahead to ask for rows: enough to keep the memory busy, for rows of any length.
JAXONEHOT_INLINE size_t Lookahead(const Table& table) {
  constexpr size_t kBytesAhead = 8192;
  constexpr size_t kMostIds = 64;
  return Least(kBytesAhead / (table.row_bytes + 1) + 1, kMostIds);
}

// `add_row(row, weight, sum)` adds the numbers that a row's bytes stand for to a bag's sum.
template <typename AddRow>
void PoolRows(const Table table, const Bags bags, Range owned, Range positions, float* sums,
              AddRow add_row) {
  const size_t width = table.width;
  const size_t lookahead = Lookahead(table);

  // A negative id becomes a huge one, so one comparison checks both ends.
  const auto prefetch = [&](size_t position) {
    if (position >= bags.num_ids) return;
    const auto id = static_cast<size_t>(bags.ids[position]);
    if (id < table.height) Prefetch(table.data + id * table.row_bytes, table.row_bytes);
  };
  const auto add = [&](size_t position, size_t bag) {
    prefetch(position + lookahead);
    const auto id = static_cast<size_t>(bags.ids[position]);
    if (id >= table.height) return;
    const float weight = bags.weights != nullptr ? bags.weights[position] : 1.0F;
    add_row(table.data + id * table.row_bytes, weight, sums + bag * width);
  };

  for (size_t i = 0; i < lookahead; ++i) prefetch(positions.begin + i);
  __builtin_memset(sums + owned.begin * width, 0,
                   (owned.end - owned.begin) * width * sizeof(float));
  if (bags.segments == nullptr) {
    for (size_t bag = owned.begin; bag < owned.end; ++bag) {
      for (size_t i = 0; i < bags.bag_size; ++i) add(bag * bags.bag_size + i, bag);
    }
    return;
  }
  for (size_t position = positions.begin; position < positions.end; ++position) {
    const auto bag = static_cast<size_t>(bags.segments[position]);
    if (owned.begin <= bag && bag < owned.end) add(position, bag);
  }
}

void Pool(const Table& table, const Bags& bags, Range owned, Range positions, float* sums) {
  const size_t width = table.width;
  const auto pool = [&](auto add_row) { PoolRows(table, bags, owned, positions, sums, add_row); };
  if (table.code_bits == 8) {
    return pool([width](const char* row, float weight, float* sum) {
      AddRowOf8Bits(reinterpret_cast<const uint8_t*>(row), width, weight, sum);
    });
  }
  if (table.code_bits == 4) {
    return pool([width](const char* row, float weight, float* sum) {
      AddRowOf4Bits(reinterpret_cast<const uint8_t*>(row), width, weight, sum);
    });
  }
  WithTypeOf(table.element, [&](auto type) {
    using Type = decltype(type);
    pool([width](const char* bytes, float weight, float* sum) {
      const auto* row = reinterpret_cast<const typename Type::Stored*>(bytes);
      ForEach(width, [&](size_t i) { sum[i] += weight * FloatOf(Type::Widen(row[i])); });
    });
  });
}

}  // namespace
}  // namespace jaxonehot

#endif  // JAXONEHOT_VECTOR_POOL_H_
