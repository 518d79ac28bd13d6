// The handlers that copy rows out of a table and into it. They take any dtype.

#include <algorithm>
#include <cstring>

#include "buffers.h"
#include "pages.h"
#include "threads.h"

namespace jaxonehot {
namespace {

using Ids = ffi::Buffer<ffi::S32>;

// The row that an id names, or null if it names none.
char* RowAt(const Table& table, int32_t id) {
  const auto row = static_cast<size_t>(id);
  return row < table.height ? table.data + row * table.row_bytes : nullptr;
}

// Calls `copy(table_row, own_row)` for each of `ids`. `rows` has a row for each.
template <typename Copy>
void CopyRows(ffi::ThreadPool threads, const Table& table, const Ids& ids, Table rows, Copy copy) {
  constexpr size_t kLookahead = 16;
  const size_t prefetched_bytes = std::min<size_t>(table.row_bytes, 8 * kCacheLine);
  const int32_t* id = ids.typed_data();
  Team team(threads, ids.element_count() * std::max(table.row_bytes, kCacheLine));
  team.Share(ids.element_count(), [&](Range range, size_t /*member*/) {
    for (size_t i = range.begin; i < range.end; ++i) {
      if (const char* ahead = RowAt(table, id[std::min(i + kLookahead, range.end - 1)])) {
        for (size_t at = 0; at < prefetched_bytes; at += kCacheLine) __builtin_prefetch(ahead + at);
      }
      copy(RowAt(table, id[i]), rows.data + i * table.row_bytes);
    }
  });
}

// A buffer that has one row of `table` for each of `ids`, which may have any shape.
Table RowsFor(const Ids& ids, const Table& table, const ffi::AnyBuffer& buffer) {
  Table rows = table;
  rows.data = static_cast<char*>(buffer.untyped_data());
  rows.height = ids.element_count();
  Require(BytesOf(rows) == buffer.size_bytes(), "the rows do not match their ids and their table");
  return rows;
}

ffi::Error Read(ffi::ThreadPool threads, ffi::AnyBuffer operand, Ids ids,
                ffi::Result<ffi::AnyBuffer> result) {
  return Guarded([&] {
    const Table table = RowsOf(operand);
    CopyRows(threads, table, ids, RowsFor(ids, table, *result), [&](const char* from, char* to) {
      if (from == nullptr) {
        std::memset(to, 0, table.row_bytes);
      } else {
        std::memcpy(to, from, table.row_bytes);
      }
    });
  });
}

ffi::Error Write(ffi::ThreadPool threads, ffi::AnyBuffer operand, Ids ids, ffi::AnyBuffer new_rows,
                 ffi::Result<ffi::AnyBuffer> result) {
  return Guarded([&] {
    const Table table = RowsOf(operand);
    RequireInPlace(table, *result);
    PrepareToStep(table.data, BytesOf(table));
    Table rows = RowsFor(ids, table, new_rows);
    const auto copy_of_rows = SeparateFrom(table, rows);
    CopyRows(threads, table, ids, rows, [&](char* to, const char* from) {
      if (to != nullptr) std::memcpy(to, from, table.row_bytes);
    });
  });
}

}  // namespace

// From a table and ids, the rows at those ids. What names no row gives zeros.
JAXONEHOT_EXPORT XLA_FFI_Handler jaxonehot_read_rows;
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxonehot_read_rows, Read,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::AnyBuffer>().Arg<Ids>().Ret<ffi::AnyBuffer>());

// From a table, distinct ids and their new rows, the same table. What names no row is dropped.
JAXONEHOT_EXPORT XLA_FFI_Handler jaxonehot_write_rows;
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxonehot_write_rows, Write,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Ids>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>());

}  // namespace jaxonehot
