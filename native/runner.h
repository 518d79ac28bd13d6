// Checking a row program against its operands, and running it on the rows of some ids.

#ifndef JAXONEHOT_RUNNER_H_
#define JAXONEHOT_RUNNER_H_

#include <algorithm>
#include <cstring>
#include <vector>

#include "buffers.h"
#include "grouping.h"
#include "threads.h"

namespace jaxonehot {

using Numbers = ffi::Span<const int32_t>;

// What `assembly.py` makes of a row program. XLA hands it over as numbers, in this order.
struct Assembly {
  int32_t num_vectors;
  int32_t num_words;  // The room that all the registers take.
  int32_t tile_rows;
  Numbers shared_offsets;  // Where the register of each shared operand starts, after their count.
  Numbers code;
};

inline Assembly AssemblyOf(Numbers numbers) {
  constexpr size_t kHeader = 4;
  Require(numbers.size() >= kHeader, "the program is cut short");
  const auto num_shared = static_cast<size_t>(numbers[3]);
  Require(num_shared <= numbers.size() - kHeader, "the program is cut short");
  const Numbers offsets(numbers.begin() + kHeader, num_shared);
  const Numbers code(offsets.end(), numbers.size() - kHeader - num_shared);
  return {numbers[0], numbers[1], numbers[2], offsets, code};
}

// What a row program reads and writes.
struct Operands {
  size_t width;  // That of a whole row.
  std::vector<Table> tables;
  std::vector<int32_t> written;  // The numbers of the tables that may be stored to.
  bool has_gradient;
  bool is_gradient_large;
  Table result;
};

inline std::vector<Table> NextTables(Remaining& operands, int32_t count, int64_t height) {
  Require(0 <= height && height <= INT32_MAX, "the height is out of range");
  std::vector<Table> tables;
  for (int32_t number = 0; number < count; ++number) {
    tables.push_back(TableOf(operands.Next()));
    Require(tables.back().height == static_cast<size_t>(height), "heights differ");
  }
  return tables;
}

class Runner {
 public:
  // All of `rest` is the program's own: its vectors, and then its shared operands.
  Runner(const Assembly& assembly, const Operands& operands, Remaining& rest)
      : operands_(operands),
        stride_(operands.width == 1 ? 1 : RoundedUp(operands.width, kLanes)),
        tile_rows_(assembly.tile_rows) {
    constexpr int32_t kMostWords = 1 << 28;
    Require(0 < tile_rows_ && tile_rows_ <= kMostTileRows, "the rows of a tile are out of range");
    Require(0 < assembly.num_words && assembly.num_words <= kMostWords, "too many registers");
    // A register may start anywhere within `num_words`, so there is room for one more after that.
    const size_t longest = RoundedUp(tile_rows_ * stride_, kPiece);
    words_.resize(RoundedUp(assembly.num_words + longest, kLanes) + kLanes);
    for (size_t place = 0; place < longest; place += kLanes) {
      row_of_lanes_.push_back(std::min(place / stride_, tile_rows_ - 1));
    }
    TakeVectors(rest, assembly.num_vectors);
    TakeShared(rest, assembly);
    TakeCode(assembly);
  }

  // Runs the program on each distinct id. Some thread also calls `beside` once.
  template <typename Beside>
  void Run(ffi::ThreadPool threads, const Grouping& grouping, Beside beside) const {
    const Update update{operands_.is_gradient_large,
                        operands_.width,
                        stride_,
                        code_.data(),
                        code_.size(),
                        operands_.tables.data(),
                        operands_.tables.size(),
                        vectors_.data(),
                        operands_.result,
                        tile_rows_,
                        row_of_lanes_.data()};
    const size_t rows_touched = grouping.count() * (operands_.tables.size() + 1);
    Team team(threads, rows_touched * std::max(operands_.width * sizeof(float), kCacheLine));

    // Each member has registers of its own, which start on a cache line.
    const auto memory = Uninitialized<uint32_t>(team.size() * words_.size() + kLanes);
    const size_t address = reinterpret_cast<uintptr_t>(memory.get()) / sizeof(uint32_t);
    uint32_t* const registers = memory.get() + (kLanes - address % kLanes);
    for (size_t member = 0; member < team.size(); ++member) {
      std::copy(words_.begin(), words_.end(), registers + member * words_.size());
    }

    const auto run = ChosenLoops().update;
    team.Share(grouping.count(), [&](Range range, size_t member) {
      if (range.begin == 0) beside();
      for (const Groups& part : grouping.parts()) {
        const size_t first = part.first_place;
        const size_t begin = std::max(range.begin, first);
        const size_t end = std::min(range.end, first + part.count);
        if (begin >= end) continue;
        run(update, part, {begin - first, end - first}, registers + member * words_.size());
      }
    });
  }

 private:
  static size_t RoundedUp(size_t number, size_t unit) { return (number + unit - 1) / unit * unit; }

  void TakeVectors(Remaining& rest, int32_t count) {
    for (int32_t number = 0; number < count; ++number) {
      Table vector = TableOf(rest.Next());
      const bool is_of_words = vector.width == 1 && vector.element == Element::kWord;
      Require(is_of_words && vector.height > 0, "a vector is empty, or is not of words");
      for (const int32_t written : operands_.written) {
        copies_.push_back(SeparateFrom(operands_.tables[written], vector));
      }
      vectors_.push_back(vector);
    }
  }

  // A number fills a piece, and a row is repeated for each row of a tile.
  void TakeShared(Remaining& rest, const Assembly& assembly) {
    for (const int32_t offset : assembly.shared_offsets) {
      const ffi::AnyBuffer buffer = rest.Next();
      const size_t size = buffer.element_count();
      Require(0 <= offset && offset < assembly.num_words, "a shared operand has no register");
      Require(size == 1 || size == operands_.width, "a shared operand is no number and no row");
      Require(buffer.size_bytes() == size * sizeof(uint32_t), "a shared operand is not of words");
      const auto* values = static_cast<const uint32_t*>(buffer.untyped_data());
      if (size == 1) {
        std::fill_n(&words_[offset], kPiece, *values);
        continue;
      }
      for (size_t row = 0; row < tile_rows_; ++row) {
        std::copy_n(values, size, &words_[offset + row * stride_]);
      }
    }
  }

  // Each instruction is checked once here, so that the inner loops need not.
  void TakeCode(const Assembly& assembly) {
    constexpr size_t kFields = sizeof(Instruction) / sizeof(int32_t);
    const size_t size = assembly.code.size();
    Require(size > 0 && size % kFields == 0, "the code is cut short");
    code_.resize(size / kFields);
    std::memcpy(code_.data(), assembly.code.begin(), size * sizeof(int32_t));
    for (size_t number = 0; number < code_.size(); ++number) {
      const Instruction& each = code_[number];
      Require(Op{0} <= each.op && each.op < Op::count, "an instruction is unknown");
      Require(each.chain_length <= code_.size() - number, "a chain is longer than the code");
      for (const Register used : {each.out, each.a, each.b, each.c}) {
        Require(used.offset < static_cast<size_t>(assembly.num_words), "a register does not exist");
      }
      CheckMemoryOf(each);
    }
  }

  void CheckMemoryOf(const Instruction& each) const {
    const auto fits = [&](const Table& table) {
      return table.width == 1 || table.width == operands_.width;
    };
    if (each.op == Op::load || each.op == Op::store) {
      Require(each.table < operands_.tables.size(), "a table does not exist");
      Require(fits(operands_.tables[each.table]), "a table has another width than the program");
    }
    if (each.op == Op::store) {
      const std::vector<int32_t>& written = operands_.written;
      Require(std::count(written.begin(), written.end(), each.table) > 0, "a table is read-only");
    }
    Require(each.op != Op::take || each.table < vectors_.size(), "a vector does not exist");
    Require(each.op != Op::gradient || operands_.has_gradient, "there is no gradient");
    Require(each.op != Op::result || fits(operands_.result), "the result is missing or misfits");
  }

  const Operands& operands_;
  size_t stride_;
  size_t tile_rows_;
  std::vector<uint32_t> words_;  // The registers, as each thread starts with them.
  std::vector<uint8_t> row_of_lanes_;
  std::vector<Table> vectors_;
  std::vector<std::unique_ptr<char[]>> copies_;
  std::vector<Instruction> code_;
};

}  // namespace jaxonehot

#endif  // JAXONEHOT_RUNNER_H_
