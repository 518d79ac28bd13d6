// Checked views of XLA's buffers. A handler trusts nothing about its operands.

#ifndef JAXONEHOT_BUFFERS_H_
#define JAXONEHOT_BUFFERS_H_

#include <cstring>
#include <exception>
#include <memory>
#include <stdexcept>
#include <string>

#include "vector/loops.h"
#include "xla/ffi/api/ffi.h"

// Python finds a handler by its name. All other symbols are hidden.
#define JAXONEHOT_EXPORT extern "C" [[gnu::visibility("default")]]

namespace jaxonehot {

namespace ffi = xla::ffi;

inline void Require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

// Runs a handler's `body`, and hands XLA any exception as an error.
template <typename Body>
ffi::Error Guarded(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("jaxonehot's native core: ") + error.what());
  }
}

// An array that is not filled with zeros first, as a `std::vector` would be.
template <typename T>
std::unique_ptr<T[]> Uninitialized(size_t count) {
  return std::unique_ptr<T[]>(new T[count]);
}

// Hands out the operands, or the results, of a call that has any number of them.
class Remaining {
 public:
  explicit Remaining(ffi::RemainingArgs args) {
    for (size_t i = 0; i < args.size(); ++i) buffers_.push_back(Checked(args.get<Buffer>(i)));
  }

  explicit Remaining(ffi::RemainingRets results) {
    for (size_t i = 0; i < results.size(); ++i)
      buffers_.push_back(*Checked(results.get<Buffer>(i)));
  }

  bool empty() const { return next_ == buffers_.size(); }

  ffi::AnyBuffer Next() {
    Require(!empty(), "a call has too few operands or results");
    return buffers_[next_++];
  }

 private:
  using Buffer = ffi::AnyBuffer;

  template <typename T>
  static T Checked(ffi::ErrorOr<T> buffer) {
    Require(buffer.has_value(), "an operand or a result is not an array");
    return buffer.value();
  }

  std::vector<Buffer> buffers_;
  size_t next_ = 0;
};

// The elements of a buffer that must have exactly `count` of them, of the given type.
template <typename T>
T* ElementsOf(const ffi::AnyBuffer& buffer, ffi::DataType type, size_t count) {
  Require(buffer.element_type() == type, "an array has the wrong dtype");
  Require(buffer.element_count() == count, "an array has the wrong size");
  return static_cast<T*>(buffer.untyped_data());
}

// A table whose rows are only to be copied. Its `element` means nothing.
inline Table RowsOf(const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  Require(shape.size() > 0, "a table has no axis of rows");
  size_t width = 1;
  for (size_t axis = 1; axis < shape.size(); ++axis) width *= shape[axis];
  const size_t row_bytes = width * ffi::ByteWidth(buffer.element_type());
  Require(row_bytes > 0, "a table's rows are empty, or have a dtype of less than a byte");
  return {static_cast<char*>(buffer.untyped_data()), static_cast<size_t>(shape[0]), width,
          row_bytes, Element::kWord};
}

// A table whose rows are to be computed with.
inline Table TableOf(const ffi::AnyBuffer& buffer) {
  Table table = RowsOf(buffer);
  const ffi::DataType type = buffer.element_type();
  if (type == ffi::BF16) {
    table.element = Element::kBfloat16;
  } else if (type == ffi::F16) {
    table.element = Element::kFloat16;
  } else {
    Require(type == ffi::F32 || type == ffi::S32, "a table has the wrong dtype");
  }
  return table;
}

// A table of bytes, each of whose rows holds `width` codes of `bits` bits, a scale and an offset.
inline Table PackedTableOf(const ffi::AnyBuffer& buffer, int32_t bits, int64_t width) {
  Table table = RowsOf(buffer);
  Require(buffer.element_type() == ffi::U8, "a packed table is not of bytes");
  Require(bits == 8 || bits == 4, "a packed table has neither 8 nor 4 bits");
  Require(0 < width && width <= INT32_MAX, "a packed table's width is out of range");
  table.width = static_cast<size_t>(width);
  table.code_bits = bits;
  Require(table.row_bytes == (table.width * bits + 7) / 8 + kScaleAndOffsetBytes,
          "a packed table's rows do not fit its width");
  return table;
}

inline size_t BytesOf(const Table& table) { return table.height * table.row_bytes; }

// XLA gives a result the memory of the operand that it is declared to replace.
inline void RequireInPlace(const Table& table, const ffi::AnyBuffer& result) {
  const bool is_same = table.data == result.untyped_data();
  Require(is_same && BytesOf(table) == result.size_bytes(), "a table is not written in place");
}

// Moves `rows` to a copy if they are the very `table` that is about to be written.
[[nodiscard]] inline std::unique_ptr<char[]> SeparateFrom(const Table& table, Table& rows) {
  if (rows.data != table.data || BytesOf(rows) == 0) return nullptr;
  auto copy = Uninitialized<char>(BytesOf(rows));
  std::memcpy(copy.get(), rows.data, BytesOf(rows));
  rows.data = copy.get();
  return copy;
}

}  // namespace jaxonehot

#endif  // JAXONEHOT_BUFFERS_H_
