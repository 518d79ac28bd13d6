// A parallel loop on XLA's own threads.

#ifndef JAXONEHOT_THREADS_H_
#define JAXONEHOT_THREADS_H_

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <memory>
#include <thread>

#include "vector/loops.h"
#include "xla/ffi/api/ffi.h"

namespace jaxonehot {

// Piece `number` of `count` about equal pieces of the indices below `size`.
inline Range PieceOf(size_t size, size_t number, size_t count) {
  return {size * number / count, size * (number + 1) / count};
}

// The threads that one job is worth. No result may depend on how many they are.
class Team {
 public:
  // `bytes` is about how much memory the job touches.
  Team(xla::ffi::ThreadPool pool, size_t bytes) : pool_(pool) {
    const size_t wanted = bytes / kBytesForAThread;
    if (wanted > 1) size_ = std::clamp<size_t>(pool.num_threads(), 1, wanted);
  }

  size_t size() const { return size_; }

  // Calls `body(range, member)` on ranges that cover the indices below `count`. No two calls at
  // one time have the same `member`, which is below `size()`. The body must not throw.
  template <typename Body>
  void Share(size_t count, const Body& body) {
    const size_t pieces = std::min(count, size_ * kPiecesForAThread);
    if (size_ == 1 || pieces <= 1) return body(Range{0, count}, 0);

    // The caller works too, and waits only for pieces that another thread has begun. So it cannot
    // hang when the pool is busy. A thread that comes late finds no piece, and touches no `body`.
    auto progress = std::make_shared<Progress>();
    const auto work = [progress, pieces, count, body = &body](size_t member) {
      for (size_t piece = progress->begun++; piece < pieces; piece = progress->begun++) {
        (*body)(PieceOf(count, piece, pieces), member);
        ++progress->done;
      }
    };

    // Every thread must round, and flush tiny numbers to zero, as the caller does.
    std::fenv_t callers_mode;
    std::fegetenv(&callers_mode);
    for (size_t member = 1; member < std::min(size_, pieces); ++member) {
      pool_.Schedule([work, member, callers_mode] {
        std::fenv_t own_mode;
        std::fegetenv(&own_mode);
        std::fesetenv(&callers_mode);
        work(member);
        std::fesetenv(&own_mode);
      });
    }
    work(0);
    while (progress->done < pieces) std::this_thread::yield();
  }

 private:
  // Waking a thread takes about as long as touching this much memory at random.
  static constexpr size_t kBytesForAThread = size_t{256} * 1024;
  // Many small pieces even out the hot ids, and a thread that starts late.
  static constexpr size_t kPiecesForAThread = 16;

  struct Progress {
    std::atomic<size_t> begun{0};
    std::atomic<size_t> done{0};
  };

  xla::ffi::ThreadPool pool_;
  size_t size_ = 1;
};

}  // namespace jaxonehot

#endif  // JAXONEHOT_THREADS_H_
