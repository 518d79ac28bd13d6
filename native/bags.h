// Reading the operands that describe some bags.

#ifndef JAXONEHOT_BAGS_H_
#define JAXONEHOT_BAGS_H_

#include "buffers.h"

namespace jaxonehot {

// The bits of the number that says which operands follow the ids.
constexpr int32_t kHasWeights = 1;
constexpr int32_t kHasSegments = 2;

// Takes the ids, and then the weights and the segments if `form` has them.
inline Bags NextBags(Remaining& operands, int32_t form, size_t num_bags) {
  const ffi::AnyBuffer ids = operands.Next();
  Bags bags{};
  bags.num_bags = num_bags;
  bags.num_ids = ids.element_count();
  bags.ids = ElementsOf<int32_t>(ids, ffi::S32, bags.num_ids);
  if ((form & kHasWeights) != 0) {
    bags.weights = ElementsOf<float>(operands.Next(), ffi::F32, bags.num_ids);
  }
  if ((form & kHasSegments) != 0) {
    bags.segments = ElementsOf<int32_t>(operands.Next(), ffi::S32, bags.num_ids);
  } else {
    bags.bag_size = num_bags > 0 ? bags.num_ids / num_bags : 0;
    Require(bags.bag_size * num_bags == bags.num_ids, "padded bags do not share their ids evenly");
  }
  return bags;
}

}  // namespace jaxonehot

#endif  // JAXONEHOT_BAGS_H_
