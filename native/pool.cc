// The handlers that sum the rows of bags.

#include <algorithm>

#include "bags.h"
#include "threads.h"

namespace jaxonehot {
namespace {

// Where the ids of the `owned` ragged bags lie, given that the segments never go down.
Range PositionsOf(const Bags& bags, Range owned) {
  const auto start_of = [&](size_t bag) -> size_t {
    const int32_t* end = bags.segments + bags.num_ids;
    return std::lower_bound(bags.segments, end, static_cast<int64_t>(bag)) - bags.segments;
  };
  return {start_of(owned.begin), start_of(owned.end)};
}

void Pool(ffi::ThreadPool threads, const Table& table, int32_t form, Remaining& operands,
          const ffi::AnyBuffer& result) {
  const size_t num_bags = result.element_count() / table.width;
  auto* sums = ElementsOf<float>(result, ffi::F32, num_bags * table.width);
  const Bags bags = NextBags(operands, form, num_bags);
  if (num_bags == 0) return;

  const auto pool = ChosenLoops().pool;
  const bool is_ragged = bags.segments != nullptr;
  if (is_ragged && !std::is_sorted(bags.segments, bags.segments + bags.num_ids)) {
    return pool(table, bags, {0, num_bags}, {0, bags.num_ids}, sums);
  }
  Team team(threads, bags.num_ids * std::max({table.row_bytes, table.width, kCacheLine}));
  team.Share(num_bags, [&](Range owned, size_t /*member*/) {
    const Range padded{owned.begin * bags.bag_size, owned.end * bags.bag_size};
    pool(table, bags, owned, is_ragged ? PositionsOf(bags, owned) : padded, sums);
  });
}

ffi::Error Handle(ffi::ThreadPool threads, int32_t form, ffi::RemainingArgs operands,
                  ffi::Result<ffi::AnyBuffer> result) {
  return Guarded([&] {
    Remaining remaining(operands);
    Pool(threads, TableOf(remaining.Next()), form, remaining, *result);
  });
}

ffi::Error HandlePacked(ffi::ThreadPool threads, int32_t form, int32_t bits, int64_t width,
                        ffi::RemainingArgs operands, ffi::Result<ffi::AnyBuffer> result) {
  return Guarded([&] {
    Remaining remaining(operands);
    Pool(threads, PackedTableOf(remaining.Next(), bits, width), form, remaining, *result);
  });
}

}  // namespace

// The operands are a table and some bags. The result has a float32 row for each bag.
JAXONEHOT_EXPORT XLA_FFI_Handler jaxonehot_pool;
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxonehot_pool, Handle,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<int32_t>("form")
                                  .RemainingArgs()
                                  .Ret<ffi::AnyBuffer>());

// The same, for a packed table.
JAXONEHOT_EXPORT XLA_FFI_Handler jaxonehot_pool_packed;
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxonehot_pool_packed, HandlePacked,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<int32_t>("form")
                                  .Attr<int32_t>("bits")
                                  .Attr<int64_t>("width")
                                  .RemainingArgs()
                                  .Ret<ffi::AnyBuffer>());

}  // namespace jaxonehot
