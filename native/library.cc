// What Python calls directly, and the choice of an instruction set.

#include <cstdlib>
#include <string_view>

#include "buffers.h"
#include "pages.h"

namespace jaxonehot {
namespace {

// Raise this, and its twin in `library.py`, when a handler's operands or an instruction change.
constexpr int kInterfaceVersion = 4;

const Loops& BestLoops() {
#ifdef JAXONEHOT_X86
  // The tests run each instruction set by naming the best one that may be used.
  const char* setting = std::getenv("JAXONEHOT_NATIVE");
  const std::string_view limit = setting != nullptr ? setting : "";
  const bool may_use_avx2 = limit != "portable";
  const bool may_use_avx512 = may_use_avx2 && limit != "avx2";
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (may_use_avx512 && has_avx512) return kAvx512Loops;
  if (may_use_avx2 && __builtin_cpu_supports("avx2")) return kAvx2Loops;
#endif
  return kPortableLoops;
}

}  // namespace

const Loops& ChosenLoops() {
  static const Loops& loops = BestLoops();
  return loops;
}

JAXONEHOT_EXPORT int jaxonehot_interface_version() { return kInterfaceVersion; }
JAXONEHOT_EXPORT int jaxonehot_ffi_major() { return XLA_FFI_API_MAJOR; }
JAXONEHOT_EXPORT int jaxonehot_ffi_minor() { return XLA_FFI_API_MINOR; }
JAXONEHOT_EXPORT const char* jaxonehot_instruction_set() { return ChosenLoops().name; }

// The names of the instructions, in the order of their numbers and with a space after each.
JAXONEHOT_EXPORT const char* jaxonehot_op_names() {
#define JAXONEHOT_NAME(name) #name " "
  return JAXONEHOT_OPS(JAXONEHOT_NAME);
#undef JAXONEHOT_NAME
}

// Gives 0 or an errno.
JAXONEHOT_EXPORT int jaxonehot_use_huge_pages(char* data, size_t bytes) {
  return MoveToHugePages(data, bytes);
}

}  // namespace jaxonehot
