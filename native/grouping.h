// Bringing together the copies of each id of a gradient, without moving their rows.
//
//   bags          [7 3] [7 9]
//   occurrences   (3, from 0) (7, from 0) (7, from 1) (9, from 1)
//   ids           3 7 9
//   starts        0 1 3 4
//
// A radix sort takes the same time for any ids. It also puts the rows in the order of their
// addresses, in which the CPU finds their pages sooner. Each thread reads all the ids and sorts
// those in a range of its own, so the threads neither wait for each other nor write to one line.

#ifndef JAXONEHOT_GROUPING_H_
#define JAXONEHOT_GROUPING_H_

#include <memory>
#include <vector>

#include "buffers.h"

namespace jaxonehot {

// One term of a gradient: a float32 row for each bag, which is added at each of the bag's ids.
// To group ids alone, give one term with no rows.
struct Term {
  Table rows;
  Bags bags;
};

class Grouping {
 public:
  // An id that is no row of a table of this `height` is left out, as is one that is in no bag.
  Grouping(ffi::ThreadPool threads, const std::vector<Term>& terms, size_t height);

  // The parts follow each other in the order of their ids.
  const std::vector<Groups>& parts() const { return parts_; }

  size_t count() const { return parts_.back().first_place + parts_.back().count; }

 private:
  std::unique_ptr<char[]> memory_;
  std::vector<Groups> parts_;
};

}  // namespace jaxonehot

#endif  // JAXONEHOT_GROUPING_H_
