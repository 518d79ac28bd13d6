// Running a row program, one tile of rows at a time.
//
// A tile is small enough that its registers stay in the cache, and large enough that
// choosing an instruction costs little beside running it.

#ifndef JAXONEHOT_VECTOR_TILE_H_
#define JAXONEHOT_VECTOR_TILE_H_

#include "arithmetic.h"
#include "blocks.h"

namespace jaxonehot {
namespace {

// The merged gradient of each id of a tile. Its copies are added in the order they were given in.
template <typename Block>
[[gnu::noinline]] void SumGroups(const Block block, const Groups gradient, Range tile,
                                 size_t stride, uint32_t* out) {
  for (size_t group = tile.begin; group < tile.end; ++group, out += stride) {
    typename Block::Values sums{};
    size_t next = gradient.starts[group];
    do {
      const Source source = gradient.sources[gradient.occurrences[next].source];
      block.template Add<Word>(source.row, source.weight, sums);
    } while (++next < gradient.starts[group + 1]);
    block.template Write<Word>(sums, out);
  }
}

// Sets row `to(i)` to row `from(i)`, for each `i` below `count`.
template <typename FromType, typename ToType, typename Block, typename From, typename To>
[[gnu::noinline]] void CopyRows(const Block block, size_t count, const From from, const To to) {
  for (size_t i = 0; i < count; ++i) {
    block.template Write<ToType>(block.template Read<FromType>(from(i)), to(i));
  }
}

class Machine {
 public:
  Machine(const Update& update, const Groups& gradient, uint32_t* registers)
      : update_(update), gradient_(gradient), registers_(registers) {}

  void Run(Range groups) {
    const size_t tile_rows = update_.tile_rows;
    ahead_ = groups;
    CountWork(tile_rows * update_.stride * update_.code_length);
    for (size_t first = groups.begin; first < groups.end; first += tile_rows) {
      const Range tile{first, Least(first + tile_rows, groups.end)};
      const size_t rows = tile.end - tile.begin;
      for (const Instruction* step = update_.code; step < update_.code + update_.code_length;) {
        if (step->chain_length == 0) {
          CountWork(rows * update_.stride);
          Execute(*step++, tile);
          continue;
        }
        if (step->is_per_row != 0) {
          RunChain<2 * kLanes / kVectorLength>(step, rows, update_.stride);
        } else {
          RunChain<kMostVectors>(step, rows * update_.stride, 1);
        }
        step += step->chain_length;
      }
    }
  }

 private:
  // The next tile's rows are asked for a few at a time, and arrive while this one computes. A row
  // is due whenever the instructions have covered as many `elements` as one row takes.
  JAXONEHOT_INLINE void CountWork(size_t elements) {
    const size_t for_a_row = update_.stride * update_.code_length;
    for (work_ += elements; work_ >= for_a_row; work_ -= for_a_row) {
      if (ahead_.begin < ahead_.end) PrefetchRows(ahead_.begin++);
    }
  }

  // Runs a chain on `count` values, each of which stands for `elements` of a row.
  template <size_t kVectors>
  [[gnu::noinline]] void RunChain(const Instruction* chain, size_t count, size_t elements) {
    constexpr size_t kAtOnce = kVectors * kVectorLength;
    static_assert(kPiece % kAtOnce == 0);
    uint32_t* const registers = registers_;
    const Instruction* const end = chain + chain->chain_length;
    for (size_t start = 0; start < count; start += kAtOnce) {
      CountWork(Least(kAtOnce, count - start) * elements * chain->chain_length);
      const uint8_t* const row_of_lanes = update_.row_of_lanes + start / kLanes;
      const auto piece_of = [&](Register each) {
        return registers + each.offset + (start & each.mask);
      };
      Accumulator<kVectors> values{};
      for (const Instruction* step = chain; step < end; ++step) {
        if (step->op == Op::broadcast) {
          values.Broadcast(registers + step->a.offset, row_of_lanes);
        } else {
          if (step->reads_a != 0) values.Read(piece_of(step->a));
          Compute(step->op, values, piece_of(step->b), piece_of(step->c));
        }
        if (step->writes_out != 0) values.Write(piece_of(step->out));
      }
    }
  }

  JAXONEHOT_INLINE void PrefetchRows(size_t group) const {
    if (update_.is_gradient_large) {
      const Occurrence first = gradient_.occurrences[gradient_.starts[group]];
      Prefetch(gradient_.sources[first.source].row, update_.width * sizeof(float));
    }
    const size_t id = gradient_.ids[group];
    for (size_t number = 0; number < update_.num_tables; ++number) {
      const Table& table = update_.tables[number];
      Prefetch(table.data + id * table.row_bytes, table.row_bytes);
    }
  }

  JAXONEHOT_INLINE void Execute(const Instruction& instruction, Range tile) const {
    const size_t width = update_.width;
    const size_t stride = update_.stride;
    const size_t rows = tile.end - tile.begin;
    uint32_t* out = registers_ + instruction.out.offset;
    const uint32_t* a = registers_ + instruction.a.offset;
    const uint32_t* b = registers_ + instruction.b.offset;
    const auto id_of = [ids = gradient_.ids + tile.begin](size_t row) { return ids[row]; };
    const auto place_of = [first = gradient_.first_place + tile.begin](size_t row) {
      return first + row;
    };
    const auto reduce = [&](float identity, auto combine) {
      for (size_t row = 0; row < rows; ++row) {
        out[row] = BitsOf(Reduce(a + row * stride, width, identity, combine));
      }
    };
    // These calls are in no chain, since the compiler would then keep its values in memory.
    const auto call = [&](auto function) {
      const size_t count = instruction.is_per_row != 0 ? 1 : width;
      const size_t length = instruction.is_per_row != 0 ? 1 : stride;
      for (size_t first = 0; first < rows * length; first += length) {
        for (size_t i = first; i < first + count; ++i) {
          const float x = FloatOf(a[i & instruction.a.mask]);
          out[i] = BitsOf(function(x, FloatOf(b[i & instruction.b.mask])));
        }
      }
    };

    switch (instruction.op) {
      case Op::gradient:
        return ForEachBlock(width,
                            [&](auto block) { SumGroups(block, gradient_, tile, stride, out); });
      case Op::row_id:
        for (size_t row = 0; row < rows; ++row) out[row] = id_of(row);
        return;
      case Op::load:
        return Load(update_.tables[instruction.table], rows, id_of, out);
      case Op::store:
        return Store(update_.tables[instruction.table], rows, id_of, a);
      case Op::result:
        return Store(update_.result, rows, place_of, a);
      case Op::take:
        return Take(update_.vectors[instruction.table], rows, a, *b, out);
      case Op::reduce_sum:
        return reduce(0, [](float x, float y) { return x + y; });
      case Op::reduce_max:
        return reduce(-__builtin_inff(), [](float x, float y) { return Maximum(x, y); });
      case Op::reduce_min:
        return reduce(__builtin_inff(), [](float x, float y) { return Minimum(x, y); });
      case Op::exp:
        return call([](float x, float /*unused*/) { return __builtin_expf(x); });
      case Op::expm1:
        return call([](float x, float /*unused*/) { return __builtin_expm1f(x); });
      case Op::log:
        return call([](float x, float /*unused*/) { return __builtin_logf(x); });
      case Op::log1p:
        return call([](float x, float /*unused*/) { return __builtin_log1pf(x); });
      case Op::tanh:
        return call([](float x, float /*unused*/) { return __builtin_tanhf(x); });
      case Op::pow:
        return call([](float x, float y) { return __builtin_powf(x, y); });
      default:
        return;  // The other instructions are arithmetic, and so in a chain.
    }
  }

  // Each index plus `shift` is clipped into range, as XLA clips it.
  static void Take(const Table& vector, size_t rows, const uint32_t* indices, uint32_t shift,
                   uint32_t* out) {
    const uint32_t* values = RowOf<Word>(vector, 0);
    const size_t last = vector.height - 1;
    for (size_t row = 0; row < rows; ++row) {
      const uint32_t index = indices[row] + shift;
      out[row] = values[(index & kSignBit) != 0 ? 0 : Least(index, last)];
    }
  }

  size_t StrideOf(const Table& table) const { return table.width == 1 ? 1 : update_.stride; }

  template <typename IdOfRow>
  void Load(const Table table, size_t rows, IdOfRow id_of, uint32_t* out) const {
    const size_t stride = StrideOf(table);
    const auto in_table = [=](size_t row) { return table.data + id_of(row) * table.row_bytes; };
    const auto in_register = [=](size_t row) { return out + row * stride; };
    WithTypeOf(table.element, [&](auto type) {
      ForEachBlock(table.width, [&](auto block) {
        CopyRows<decltype(type), Word>(block, rows, in_table, in_register);
      });
    });
  }

  template <typename IdOfRow>
  void Store(const Table table, size_t rows, IdOfRow id_of, const uint32_t* values) const {
    const size_t stride = StrideOf(table);
    const auto in_table = [=](size_t row) { return table.data + id_of(row) * table.row_bytes; };
    const auto in_register = [=](size_t row) { return values + row * stride; };
    WithTypeOf(table.element, [&](auto type) {
      ForEachBlock(table.width, [&](auto block) {
        CopyRows<Word, decltype(type)>(block, rows, in_register, in_table);
      });
    });
  }

  const Update update_;
  const Groups gradient_;
  uint32_t* const registers_;
  Range ahead_{};  // The groups whose rows are still to be asked for.
  size_t work_ = 0;
};

void RunProgram(const Update& update, const Groups& gradient, Range groups, uint32_t* registers) {
  Machine(update, gradient, registers).Run(groups);
}

}  // namespace
}  // namespace jaxonehot

#endif  // JAXONEHOT_VECTOR_TILE_H_
