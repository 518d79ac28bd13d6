// The interface of the inner loops. All that they are given has been checked, except for ids and
// the numbers of bags, which `pool` checks as it goes.
//
// The files of this folder call no inline function of the standard library. The linker keeps just
// one copy of such a function, and might keep the one that needs AVX-512.

#ifndef JAXONEHOT_VECTOR_LOOPS_H_
#define JAXONEHOT_VECTOR_LOOPS_H_

#include <cstddef>
#include <cstdint>

#include "../program.h"

namespace jaxonehot {

// Loops take this many values at a time on every instruction set, so all give the same sums.
constexpr size_t kLanes = 16;
// The most values that a chain takes at a time. A register is padded to a multiple of it.
constexpr size_t kPiece = 128;
constexpr size_t kMostTileRows = 128;
constexpr size_t kCacheLine = 64;
// What follows the codes in a row of a packed table.
constexpr size_t kScaleAndOffsetBytes = 7;

// How a table's elements are stored. A word is a float32 or an int32.
enum class Element : uint8_t { kWord, kBfloat16, kFloat16 };

struct Table {
  char* data;
  size_t height;
  size_t width;
  size_t row_bytes;
  Element element;
  int code_bits = 0;  // 8 or 4 if the rows are packed, in which case `element` means nothing.
};

// The ids of some bags, in one vector.
struct Bags {
  size_t num_bags;
  size_t num_ids;
  const int32_t* ids;
  const float* weights;     // Null stands for ones.
  const int32_t* segments;  // The bag of each id, or null if every bag has `bag_size` ids.
  size_t bag_size;
};

struct Range {
  size_t begin;
  size_t end;
};

// What a gradient adds to the rows of some ids.
struct Source {
  const float* row;
  float weight;
};

// One id of a gradient, and the number of its source.
struct Occurrence {
  uint32_t id;
  uint32_t source;
};

// The part of a gradient that has some range of ids, sorted by id. A group is one id's occurrences.
struct Groups {
  size_t count;
  size_t first_place;  // How many groups the earlier parts have.
  const uint32_t* ids;
  // Where each group starts in `occurrences`, and then where the last ends.
  const uint32_t* starts;
  const Occurrence* occurrences;
  const Source* sources;
};

struct Update {
  bool is_gradient_large;  // Whether the rows of its sources are too many to stay in the cache.
  size_t width;
  size_t
      stride;  // The places of a row in a register. Unless it is 1, it is a multiple of `kLanes`.
  const Instruction* code;
  size_t code_length;
  const Table* tables;
  size_t num_tables;
  const Table* vectors;  // What `take` reads from. Each has rows of one word, and at least one.
  Table result;          // It has a row for each group.
  size_t tile_rows;
  const uint8_t* row_of_lanes;  // For each `kLanes` places of a register, the row that they are of.
};

struct Loops {
  const char* name;
  // Sets the `sums` of the `owned` bags from the ids at `positions`.
  void (*pool)(const Table& table, const Bags& bags, Range owned, Range positions, float* sums);
  // Runs the program on the rows of some groups.
  void (*update)(const Update& update, const Groups& gradient, Range groups, uint32_t* registers);
};

extern const Loops kPortableLoops;
extern const Loops kAvx2Loops;
extern const Loops kAvx512Loops;

// The best that this CPU can run.
const Loops& ChosenLoops();

}  // namespace jaxonehot

#endif  // JAXONEHOT_VECTOR_LOOPS_H_
