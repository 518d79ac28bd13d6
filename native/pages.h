// Asking Linux for huge pages. No call here changes what the memory holds.

#ifndef JAXONEHOT_PAGES_H_
#define JAXONEHOT_PAGES_H_

#include <sys/mman.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>

namespace jaxonehot {

// Gives `advice` for the huge pages that fit wholly within some memory. Returns 0 or an errno.
inline int Advise([[maybe_unused]] char* data, [[maybe_unused]] size_t bytes,
                  [[maybe_unused]] int advice) {
#ifdef __linux__
  constexpr size_t kPage = size_t{2} << 20;
  const size_t skipped = (kPage - reinterpret_cast<uintptr_t>(data) % kPage) % kPage;
  if (bytes < skipped + kPage) return 0;
  return madvise(data + skipped, (bytes - skipped) / kPage * kPage, advice) == 0 ? 0 : errno;
#else
  return ENOTSUP;
#endif
}

inline int MoveToHugePages(char* data, size_t bytes) {
  constexpr int kCollapse = 25;  // This is MADV_COLLAPSE, which older headers lack.
  return Advise(data, bytes, kCollapse);
}

// For a result that is about to be written in full, so that huge pages take no more memory. A large
// one comes fresh from the system at every call, and faulting in its small pages would be most of
// the step.
inline void PrepareToFill(char* data, size_t bytes) {
  constexpr size_t kLarge = size_t{16} << 20;
  constexpr int kHugePage = 14;  // This is MADV_HUGEPAGE.
  if (bytes >= kLarge) Advise(data, bytes, kHugePage);
}

}  // namespace jaxonehot

#endif  // JAXONEHOT_PAGES_H_
