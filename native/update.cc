// The handlers that run a row program: on a gradient's rows in place, or on rows to be looked up.

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "bags.h"
#include "pages.h"
#include "runner.h"

namespace jaxonehot {
namespace {

// About as much as stays in a second-level cache.
constexpr size_t kCachedBytes = size_t{512} * 1024;

std::vector<Term> NextTerms(Remaining& operands, Numbers forms) {
  std::vector<Term> terms;
  for (const int32_t form : forms) {
    const ffi::AnyBuffer buffer = operands.Next();
    Require(buffer.element_type() == ffi::F32, "a gradient is not float32");
    const Table rows = TableOf(buffer);
    terms.push_back({rows, NextBags(operands, form, rows.height)});
    Require(rows.width == terms[0].rows.width, "the terms of a gradient differ in width");
  }
  Require(!terms.empty(), "a gradient has no terms");
  return terms;
}

void ClearSpareRows(ffi::ThreadPool threads, const Table& result, size_t used) {
  char* spare = result.data + used * result.row_bytes;
  const size_t bytes = (result.height - used) * result.row_bytes;
  if (bytes == 0) return;
  Team(threads, bytes).Share(bytes, [&](Range range, size_t /*member*/) {
    std::memset(spare + range.begin, 0, range.end - range.begin);
  });
}

void UpdateRows(ffi::ThreadPool threads, const Assembly& assembly, int64_t height,
                int32_t num_tables, Numbers forms, Numbers written, Remaining args,
                Remaining results) {
  Operands operands{};
  operands.tables = NextTables(args, num_tables, height);
  std::vector<Term> terms = NextTerms(args, forms);
  std::vector<std::unique_ptr<char[]>> copies;
  for (const int32_t number : written) {
    Require(0 <= number && number < num_tables, "a result replaces no table");
    const Table& table = operands.tables[number];
    RequireInPlace(table, results.Next());
    PrepareToStep(table.data, BytesOf(table));
    for (Term& term : terms) copies.push_back(SeparateFrom(table, term.rows));
    operands.written.push_back(number);
  }
  size_t gradient_bytes = 0;
  for (const Term& term : terms) gradient_bytes += BytesOf(term.rows);
  operands.has_gradient = true;
  operands.is_gradient_large = gradient_bytes > kCachedBytes;
  operands.width = terms[0].rows.width;

  const Grouping grouping(threads, terms, height);
  const ffi::AnyBuffer ids = results.Next();
  const size_t places = ids.element_count();
  auto* distinct_ids = ElementsOf<int32_t>(ids, ffi::S32, places);
  Require(grouping.count() <= places, "the ids have too few places");
  const bool has_result = !results.empty();
  if (has_result) {
    operands.result = TableOf(results.Next());
    Require(operands.result.height == places, "the result does not match the ids");
    PrepareToFill(operands.result.data, BytesOf(operands.result));
  }

  Runner(assembly, operands, args).Run(threads, grouping, [&] {
    for (const Groups& part : grouping.parts()) {
      std::copy_n(part.ids, part.count, distinct_ids + part.first_place);
    }
    std::fill(distinct_ids + grouping.count(), distinct_ids + places, height);
  });
  if (has_result) ClearSpareRows(threads, operands.result, grouping.count());
}

void ComputeRows(ffi::ThreadPool threads, const Assembly& assembly, int64_t height,
                 int32_t num_tables, Remaining args, Remaining results) {
  Operands operands{};
  operands.tables = NextTables(args, num_tables, height);
  operands.result = TableOf(results.Next());
  operands.width = operands.result.width;
  PrepareToFill(operands.result.data, BytesOf(operands.result));

  // Each id is a bag of its own, so the source of an occurrence is its position among the ids.
  const size_t count = operands.result.height;
  const Bags bags = NextBags(args, /*form=*/0, count);
  Require(bags.num_ids == count, "the result does not have a row for each id");
  auto* places = ElementsOf<int32_t>(results.Next(), ffi::S32, count);
  const Grouping grouping(threads, {{Table{}, bags}}, height);

  Runner(assembly, operands, args).Run(threads, grouping, [&] {
    std::fill_n(places, count, count);
    for (const Groups& part : grouping.parts()) {
      auto place = static_cast<int32_t>(part.first_place) - 1;
      uint32_t previous_id = UINT32_MAX;
      for (size_t i = 0; i < part.starts[part.count]; ++i) {
        const Occurrence each = part.occurrences[i];
        place += each.id != previous_id ? 1 : 0;
        places[each.source] = place;
        previous_id = each.id;
      }
    }
  });
  // A lookup that clips reads the last row for an id that names none, and then masks it.
  if (grouping.count() < count) ClearSpareRows(threads, operands.result, count - 1);
}

ffi::Error HandleUpdate(ffi::ThreadPool threads, Numbers assembly, int64_t height,
                        int32_t num_tables, Numbers forms, Numbers written, ffi::RemainingArgs args,
                        ffi::RemainingRets results) {
  return Guarded([&] {
    UpdateRows(threads, AssemblyOf(assembly), height, num_tables, forms, written, Remaining(args),
               Remaining(results));
  });
}

ffi::Error HandleCompute(ffi::ThreadPool threads, Numbers assembly, int64_t height,
                         int32_t num_tables, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return Guarded([&] {
    ComputeRows(threads, AssemblyOf(assembly), height, num_tables, Remaining(args),
                Remaining(results));
  });
}

}  // namespace

// The operands are the tables, the rows and bags of each term, the vectors and the shared values.
// `forms` has the form of each term's bags, and `written` the table that each of the first results
// replaces. The other results are the distinct ids in order, and perhaps the program's result. A
// spare place holds the height, and zeros.
JAXONEHOT_EXPORT XLA_FFI_Handler jaxonehot_update_rows;
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxonehot_update_rows, HandleUpdate,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<Numbers>("assembly")
                                  .Attr<int64_t>("height")
                                  .Attr<int32_t>("num_tables")
                                  .Attr<Numbers>("forms")
                                  .Attr<Numbers>("written")
                                  .RemainingArgs()
                                  .RemainingRets());

// The operands are the tables, some ids, the vectors and the shared values. The first result has
// room for a row for each id, and starts with the program's result for each distinct one. The
// second has each id's place in that, or the number of ids if it names no row.
JAXONEHOT_EXPORT XLA_FFI_Handler jaxonehot_compute_rows;
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxonehot_compute_rows, HandleCompute,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<Numbers>("assembly")
                                  .Attr<int64_t>("height")
                                  .Attr<int32_t>("num_tables")
                                  .RemainingArgs()
                                  .RemainingRets());

}  // namespace jaxonehot
