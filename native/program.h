// A row program, as instructions on tiles of rows.
//
// A register holds one value for each element of a tile, or one for each of its rows. This is SGD,
// where `rate` is a shared operand that holds minus the rate:
//
//   gradient              -> g
//   load                  -> w     from table 0
//   mul_add g rate w      -> new
//   store new                      to table 0
//
// Values are 32 bits wide: floats, integers, or booleans as 0 and 1. A 16-bit float is kept as the
// float that it equals. `jaxonehot/_kernels/native/assembly.py` writes the instructions.

#ifndef JAXONEHOT_PROGRAM_H_
#define JAXONEHOT_PROGRAM_H_

#include <cstdint>

// Python learns each instruction's number from this list.
// clang-format off
#define JAXONEHOT_OPS(X)                                                                       \
  X(gradient) X(row_id) X(load) X(store) X(result) X(take)                                     \
  X(reduce_sum) X(reduce_max) X(reduce_min)                                                    \
  X(exp) X(expm1) X(log) X(log1p) X(pow) X(tanh)                                               \
  X(add) X(sub) X(mul) X(div) X(max) X(min) X(neg) X(abs) X(sign) X(sqrt) X(rsqrt)             \
  X(mul_add) X(add_product) X(floor) X(ceil) X(broadcast)                                      \
  X(eq) X(ne) X(lt) X(le) X(is_finite) X(select)                                               \
  X(int_add) X(int_sub) X(int_mul) X(int_max) X(int_min) X(int_eq) X(int_ne) X(int_lt)         \
  X(int_le) X(int_and) X(int_or) X(int_xor)                                                    \
  X(to_int) X(to_float) X(round_to_bfloat16) X(round_to_float16)                               \
  X(round_at_random_to_bfloat16) X(round_at_random_to_float16)
// clang-format on

namespace jaxonehot {

enum class Op : int32_t {
#define JAXONEHOT_ENUMERATOR(name) name,
  JAXONEHOT_OPS(JAXONEHOT_ENUMERATOR)
#undef JAXONEHOT_ENUMERATOR
      count
};

// Whether an instruction makes each value alone, and calls no function. Those end the list.
constexpr bool IsArithmetic(Op op) { return op >= Op::add; }

struct Register {
  uint32_t offset;  // Where it starts among the words of all the registers.
  // All ones if it has a place for each value of a tile. Zero if every piece of the tile uses its
  // first places, as for a shared number or for a value that never leaves its chain.
  uint32_t mask;
};

// A chain is a run of arithmetic instructions. It takes a tile a piece at a time, and each result
// is handed on to the next instruction in the CPU's own registers.
struct Instruction {
  Op op;
  uint32_t table;         // The table of a load or a store, or the vector of a take.
  uint32_t is_per_row;    // Whether the result has one value for each row, and not a whole row.
  uint32_t chain_length;  // How many of its chain are left, itself included. Zero if it is in none.
  uint32_t reads_a;       // False if its first operand is handed to it.
  uint32_t writes_out;    // False if its result is only handed on.
  Register out;           // A register that the instruction does not use may be any.
  Register a;
  Register b;
  Register c;
};

}  // namespace jaxonehot

#endif  // JAXONEHOT_PROGRAM_H_
