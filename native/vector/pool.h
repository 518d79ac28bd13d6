// Summing the rows of bags.

#ifndef JAXONEHOT_VECTOR_POOL_H_
#define JAXONEHOT_VECTOR_POOL_H_

#include "packed.h"
#include "row.h"

namespace jaxonehot {
namespace {

template <typename Type>
void PoolRowsOf(const Table table, const Bags bags, Range owned, Range positions, float* sums) {
  const size_t width = table.width;
  const size_t lookahead = Lookahead(table);

  const auto add = [&](size_t position, size_t bag) {
    PrefetchRowAt(table, bags, position + lookahead);
    const auto id = static_cast<size_t>(bags.ids[position]);
    if (id >= table.height) return;
    const auto* row = RowOf<Type>(table, id);
    const float weight = bags.weights != nullptr ? bags.weights[position] : 1.0F;
    float* sum = sums + bag * width;
    ForEach(width, [&](size_t i) { sum[i] += weight * FloatOf(Type::Widen(row[i])); });
  };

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
  for (size_t i = 0; i < Lookahead(table); ++i) PrefetchRowAt(table, bags, positions.begin + i);
  __builtin_memset(sums + owned.begin * table.width, 0,
                   (owned.end - owned.begin) * table.width * sizeof(float));
  if (table.code_bits == 8) return PoolPackedRows<8>(table, bags, owned, positions, sums);
  if (table.code_bits == 4) return PoolPackedRows<4>(table, bags, owned, positions, sums);
  WithTypeOf(table.element,
             [&](auto type) { PoolRowsOf<decltype(type)>(table, bags, owned, positions, sums); });
}

}  // namespace
}  // namespace jaxonehot

#endif  // JAXONEHOT_VECTOR_POOL_H_
