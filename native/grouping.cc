#include "grouping.h"

#include <algorithm>
#include <array>
#include <utility>

#include "threads.h"

namespace jaxonehot {
namespace {

// Fewer occurrences than this are sorted sooner by comparing them.
constexpr size_t kFewOccurrences = 48;

// With more bits to a digit, its counts would not stay in the first-level cache.
constexpr int kMostDigitBits = 12;

// Every part reads all the ids, so more parts than this would gain little.
constexpr size_t kMostParts = 8;

int BitsToWrite(size_t number) { return number == 0 ? 0 : 64 - __builtin_clzll(number); }

// The ids of a bag share one source, unless each has a weight.
size_t NumSources(const Bags& bags) {
  return bags.weights != nullptr ? bags.num_ids : bags.num_bags;
}

// Calls `visit(position, bag)` for each id that is in a bag.
template <typename Visit>
void ForEachId(const Bags bags, Visit visit) {
  if (bags.segments != nullptr) {
    for (size_t position = 0; position < bags.num_ids; ++position) {
      // A negative number becomes a huge one, so one comparison checks both ends.
      const auto bag = static_cast<size_t>(bags.segments[position]);
      if (bag < bags.num_bags) visit(position, bag);
    }
    return;
  }
  for (size_t bag = 0, position = 0; bag < bags.num_bags; ++bag) {
    for (const size_t end = position + bags.bag_size; position < end; ++position) {
      visit(position, bag);
    }
  }
}

void ListSources(const std::vector<Term>& terms, Source* sources) {
  for (const Term& term : terms) {
    const auto* rows = reinterpret_cast<const float*>(term.rows.data);
    const size_t width = term.rows.width;
    const Bags bags = term.bags;
    if (rows == nullptr) return;
    if (bags.weights != nullptr) {
      ForEachId(bags, [&](size_t position, size_t bag) {
        sources[position] = {rows + bag * width, bags.weights[position]};
      });
    } else {
      for (size_t bag = 0; bag < bags.num_bags; ++bag) sources[bag] = {rows + bag * width, 1.0F};
    }
    sources += NumSources(bags);
  }
}

// The least id of each of `count` parts of about equal size, and then the height. A sample decides.
std::vector<uint32_t> ChooseBounds(const std::vector<Term>& terms, size_t num_ids, size_t height,
                                   size_t count) {
  constexpr size_t kSampleSize = 256;
  std::vector<uint32_t> bounds(count + 1, height);
  bounds[0] = 0;
  if (count == 1) return bounds;

  std::vector<uint32_t> sample;
  // With an odd stride, the sample does not come from one column of bags whose size is even.
  const size_t stride = (num_ids / kSampleSize) | 1;
  for (const Term& term : terms) {
    for (size_t position = 0; position < term.bags.num_ids; position += stride) {
      const auto id = static_cast<uint32_t>(term.bags.ids[position]);
      if (id < height) sample.push_back(id);
    }
  }
  if (sample.empty()) return bounds;
  auto previous = sample.begin();
  for (size_t part = 1; part < count; ++part) {
    const auto next = sample.begin() + static_cast<ptrdiff_t>(sample.size() * part / count);
    std::nth_element(previous, next, sample.end());
    bounds[part] = *next;
    previous = next;
  }
  return bounds;
}

// A negative id counts as a huge one.
size_t CountBelow(const std::vector<Term>& terms, uint32_t bound) {
  uint32_t count = 0;
  if (bound == 0) return 0;
  for (const Term& term : terms) {
    for (size_t i = 0; i < term.bags.num_ids; ++i) {
      count += static_cast<uint32_t>(term.bags.ids[i]) < bound ? 1 : 0;
    }
  }
  return count;
}

// Lists the occurrences of the ids from `low` up to `high`, and gives their number. It may write
// one more. Writing every time, and keeping only some, spares a branch that is hard to foresee.
size_t Collect(const std::vector<Term>& terms, uint32_t low, uint32_t high, Occurrence* out) {
  size_t count = 0;
  size_t first_source = 0;
  for (const Term& term : terms) {
    const Bags bags = term.bags;
    ForEachId(bags, [&](size_t position, size_t bag) {
      const auto id = static_cast<uint32_t>(bags.ids[position]);
      const size_t source = first_source + (bags.weights != nullptr ? position : bag);
      out[count] = {id, static_cast<uint32_t>(source)};
      count += id - low < high - low ? 1 : 0;
    });
    first_source += NumSources(bags);
  }
  return count;
}

// One stable pass of a radix sort, by some bits of each id's distance from `low`.
void SortByDigit(const Occurrence* from, Occurrence* to, size_t size, uint32_t low, int shift,
                 int bits) {
  const uint32_t mask = (1U << bits) - 1;
  const auto digit_of = [&](Occurrence each) { return ((each.id - low) >> shift) & mask; };
  std::array<uint32_t, size_t{1} << kMostDigitBits> places;
  std::fill_n(places.begin(), mask + 1, 0);
  for (size_t i = 0; i < size; ++i) ++places[digit_of(from[i])];
  // Each count becomes the place where the occurrences of that digit start.
  uint32_t start = 0;
  for (size_t digit = 0; digit <= mask; ++digit) start += std::exchange(places[digit], start);
  for (size_t i = 0; i < size; ++i) {
    const Occurrence each = from[i];
    to[places[digit_of(each)]++] = each;
  }
}

// Sorts by id, and keeps the order of each id's copies. Gives whichever array holds the result.
Occurrence* Sort(Occurrence* from, Occurrence* spare, size_t size, uint32_t low, uint32_t high) {
  const auto comes_before = [](Occurrence a, Occurrence b) { return a.id < b.id; };
  // The ids of an optimizer's update come from an earlier grouping, and are in order already.
  if (std::is_sorted(from, from + size, comes_before)) return from;
  if (size < kFewOccurrences) {
    for (Occurrence* next = from; next < from + size; ++next) {
      std::rotate(std::upper_bound(from, next, *next, comes_before), next, next + 1);
    }
    return from;
  }

  const int id_bits = BitsToWrite(high - low - 1);
  const int most_bits = std::min(BitsToWrite(size) - 1, kMostDigitBits);
  const int num_passes = (id_bits + most_bits - 1) / most_bits;
  const int bits = (id_bits + num_passes - 1) / num_passes;
  for (int pass = 0; pass < num_passes; ++pass) {
    SortByDigit(from, spare, size, low, pass * bits, bits);
    std::swap(from, spare);
  }
  return from;
}

// Gives the number of groups. Like `Collect`, it writes every time.
size_t FindGroups(const Occurrence* sorted, size_t size, uint32_t* ids, uint32_t* starts) {
  size_t count = 0;
  uint32_t previous_id = UINT32_MAX;
  for (size_t i = 0; i < size; ++i) {
    const uint32_t id = sorted[i].id;
    ids[count] = id;
    starts[count] = static_cast<uint32_t>(i);
    count += id != previous_id ? 1 : 0;
    previous_id = id;
  }
  starts[count] = static_cast<uint32_t>(size);
  return count;
}

}  // namespace

Grouping::Grouping(ffi::ThreadPool threads, const std::vector<Term>& terms, size_t height) {
  size_t num_ids = 0;
  size_t num_sources = 0;
  for (const Term& term : terms) {
    num_ids += term.bags.num_ids;
    num_sources += NumSources(term.bags);
  }
  Require(num_ids <= INT32_MAX, "a gradient has 2**31 ids or more");
  Require(num_sources <= UINT32_MAX, "a gradient has 2**32 bags or more");

  Team team(threads, num_ids * 4 * sizeof(Occurrence));
  parts_.resize(std::min(team.size(), kMostParts));
  const std::vector<uint32_t> bounds = ChooseBounds(terms, num_ids, height, parts_.size());

  // Each part has one place to spare. The allocator keeps one large block for the next step, where
  // it would give several back to the system.
  const size_t places = num_ids + parts_.size();
  const size_t bytes_for_a_place = 2 * sizeof(Occurrence) + 2 * sizeof(uint32_t);
  memory_ = Uninitialized<char>(num_sources * sizeof(Source) + places * bytes_for_a_place);
  auto* sources = reinterpret_cast<Source*>(memory_.get());
  auto* collected = reinterpret_cast<Occurrence*>(sources + num_sources);
  Occurrence* spare = collected + places;
  auto* ids = reinterpret_cast<uint32_t*>(spare + places);
  uint32_t* starts = ids + places;

  team.Share(parts_.size(), [&](Range numbers, size_t /*member*/) {
    for (size_t number = numbers.begin; number < numbers.end; ++number) {
      if (number == 0) ListSources(terms, sources);
      const uint32_t low = bounds[number];
      const uint32_t high = bounds[number + 1];
      const size_t at = CountBelow(terms, low) + number;
      const size_t size = Collect(terms, low, high, collected + at);
      const Occurrence* sorted = Sort(collected + at, spare + at, size, low, high);
      const size_t count = FindGroups(sorted, size, ids + at, starts + at);
      parts_[number] = {count, 0, ids + at, starts + at, sorted, sources};
    }
  });
  for (size_t number = 1; number < parts_.size(); ++number) {
    parts_[number].first_place = parts_[number - 1].first_place + parts_[number - 1].count;
  }
}

}  // namespace jaxonehot
