// Bringing together the copies of each id of a gradient, without moving their rows.
//
//   ids           7 3 7 9
//   occurrences   (3, at 1) (7, at 0) (7, at 2) (9, at 3)
//   starts        0 1 3 4
//
// A radix sort takes the same time for any ids. It also puts the rows in the order of their
// addresses, in which the CPU finds their pages sooner.

#ifndef JAXONEHOT_GROUPING_H_
#define JAXONEHOT_GROUPING_H_

#include <memory>
#include <vector>

#include "buffers.h"

namespace jaxonehot {

// One term of a gradient: a float32 row for each bag, which is added at each of the bag's ids.
struct Term {
  Table rows;
  Bags bags;
};

class Grouping {
 public:
  // An id that is no row of a table of this `height` is left out, as is one that is in no bag.
  Grouping(ffi::ThreadPool threads, const std::vector<Term>& terms, size_t height);

  Groups groups() const;

 private:
  void Collect(const Term& term, size_t height);
  void Sort(ffi::ThreadPool threads, size_t height);
  void FindStarts();

  size_t num_occurrences_ = 0;
  size_t num_groups_ = 0;
  std::unique_ptr<Occurrence[]> occurrences_;
  std::unique_ptr<const float*[]> rows_;
  std::unique_ptr<float[]> weights_;
  std::unique_ptr<uint32_t[]> starts_;
};

}  // namespace jaxonehot

#endif  // JAXONEHOT_GROUPING_H_
