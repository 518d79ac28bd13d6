#include "grouping.h"

#include <algorithm>
#include <utility>

#include "threads.h"

namespace jaxonehot {
namespace {

// Fewer occurrences than this are sorted sooner by comparing them.
constexpr size_t kFewOccurrences = 48;

// With more bits to a digit, its counts would not stay in the first-level cache.
constexpr int kMostDigitBits = 12;

int BitsToWrite(size_t number) { return number == 0 ? 0 : 64 - __builtin_clzll(number); }

bool ComesBefore(Occurrence a, Occurrence b) {
  return std::pair(a.id, a.position) < std::pair(b.id, b.position);
}

// One stable pass of a radix sort. Each member of the team takes one block of `from`.
void SortByDigit(Team& team, const Occurrence* from, Occurrence* to, size_t size, int shift,
                 int bits) {
  const size_t num_digits = size_t{1} << bits;
  const size_t num_blocks = team.size();
  std::vector<uint32_t> counts(num_blocks * num_digits);
  const auto for_each_occurrence = [&](auto visit) {
    team.Share(num_blocks, [&, visit](Range blocks, size_t /*member*/) {
      for (size_t block = blocks.begin; block < blocks.end; ++block) {
        uint32_t* counts_of_block = counts.data() + block * num_digits;
        const Range range = PieceOf(size, block, num_blocks);
        for (size_t i = range.begin; i < range.end; ++i) {
          visit(from[i], counts_of_block[(from[i].id >> shift) & (num_digits - 1)]);
        }
      }
    });
  };

  for_each_occurrence([](Occurrence /*occurrence*/, uint32_t& count) { ++count; });
  // Each count becomes the place where that block's occurrences of that digit start.
  uint32_t start = 0;
  for (size_t digit = 0; digit < num_digits; ++digit) {
    for (size_t block = 0; block < num_blocks; ++block) {
      start += std::exchange(counts[block * num_digits + digit], start);
    }
  }
  for_each_occurrence([to](Occurrence occurrence, uint32_t& place) { to[place++] = occurrence; });
}

}  // namespace

Grouping::Grouping(ffi::ThreadPool threads, const std::vector<Term>& terms, size_t height) {
  size_t num_ids = 0;
  bool is_weighted = false;
  for (const Term& term : terms) {
    num_ids += term.bags.num_ids;
    is_weighted |= term.bags.weights != nullptr;
  }
  Require(num_ids <= INT32_MAX, "a gradient has 2**31 ids or more");

  occurrences_ = Uninitialized<Occurrence>(num_ids);
  rows_ = Uninitialized<const float*>(num_ids);
  if (is_weighted) weights_ = Uninitialized<float>(num_ids);
  for (const Term& term : terms) Collect(term, height);
  Sort(threads, height);
  FindStarts();
}

Groups Grouping::groups() const {
  return {num_groups_, starts_.get(), occurrences_.get(), rows_.get(), weights_.get()};
}

void Grouping::Collect(const Term& term, size_t height) {
  const Bags bags = term.bags;
  const auto* rows = reinterpret_cast<const float*>(term.rows.data);
  const size_t width = term.rows.width;
  size_t count = num_occurrences_;

  // A negative id or bag becomes a huge one, so one comparison checks both ends.
  const auto collect = [&](size_t position, size_t bag) {
    const auto id = static_cast<size_t>(bags.ids[position]);
    if (id >= height || bag >= bags.num_bags) return;
    occurrences_[count] = {static_cast<uint32_t>(id), static_cast<uint32_t>(count)};
    rows_[count] = rows + bag * width;
    if (weights_) weights_[count] = bags.weights != nullptr ? bags.weights[position] : 1.0F;
    ++count;
  };

  if (bags.segments != nullptr) {
    for (size_t i = 0; i < bags.num_ids; ++i) collect(i, static_cast<size_t>(bags.segments[i]));
  } else {
    for (size_t bag = 0; bag < bags.num_bags; ++bag) {
      for (size_t i = 0; i < bags.bag_size; ++i) collect(bag * bags.bag_size + i, bag);
    }
  }
  num_occurrences_ = count;
}

void Grouping::Sort(ffi::ThreadPool threads, size_t height) {
  const size_t size = num_occurrences_;
  Occurrence* begin = occurrences_.get();
  // The ids of an optimizer's update come from an earlier grouping, and are in order already.
  if (std::is_sorted(begin, begin + size, ComesBefore)) return;
  if (size < kFewOccurrences) return std::sort(begin, begin + size, ComesBefore);

  const int id_bits = BitsToWrite(std::min<size_t>(height - 1, INT32_MAX));
  const int most_bits = std::min(BitsToWrite(size) - 1, kMostDigitBits);
  const int num_passes = (id_bits + most_bits - 1) / most_bits;
  const int bits = (id_bits + num_passes - 1) / num_passes;

  Team team(threads, size * sizeof(Occurrence));
  auto sorted = Uninitialized<Occurrence>(size);
  for (int pass = 0; pass < num_passes; ++pass) {
    SortByDigit(team, occurrences_.get(), sorted.get(), size, pass * bits, bits);
    std::swap(occurrences_, sorted);
  }
}

void Grouping::FindStarts() {
  const size_t size = num_occurrences_;
  starts_ = Uninitialized<uint32_t>(size + 1);
  size_t count = 0;
  uint32_t previous_id = UINT32_MAX;
  for (size_t i = 0; i < size; ++i) {
    // Writing every time, and keeping it only for a new id, spares a branch that is hard to
    // foresee.
    starts_[count] = static_cast<uint32_t>(i);
    count += occurrences_[i].id != previous_id ? 1 : 0;
    previous_id = occurrences_[i].id;
  }
  starts_[count] = static_cast<uint32_t>(size);
  num_groups_ = count;
}

}  // namespace jaxonehot
