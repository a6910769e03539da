#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "backends/cpu/pool.h"
#include "base/portable.h"

namespace basalt::cpu {

// The threads and scratch memory of one operation.
//
// Compiling rehearses the operation in a context without memory, where loops do nothing, to learn what it takes. So an
// operation touches memory only within its loops, and what it takes depends on nothing but shapes.
class Context {
 public:
  // Equal arrays, one for each thread.
  template <class T>
  struct PerThread {
    T* first;
    size_t stride;

    T* operator[](int thread) const { return first + thread * stride; }
  };

  // Without `scratch`, a rehearsal.
  Context(Pool& pool, std::byte* scratch) : pool_(pool), scratch_(scratch) {}

  int num_threads() const { return pool_.num_threads(); }
  size_t taken_bytes() const { return taken_bytes_; }

  // With any contents, and aligned to a cache line.
  template <class T>
  T* take(size_t count) {
    const size_t offset = taken_bytes_;
    taken_bytes_ += round_up(count * sizeof(T), kAlignment);
    return rehearsing() ? nullptr : reinterpret_cast<T*>(scratch_ + offset);
  }

  template <class T>
  PerThread<T> take_per_thread(size_t count) {
    const size_t stride = round_up(count, kAlignment);
    return {take<T>(stride * num_threads()), stride};
  }

  // A number that is known only when the program runs; 0 in a rehearsal.
  int read(const int32_t* number) const { return rehearsing() ? 0 : *number; }

  // Calls `body(begin, end, thread)` on ranges that cover [0, count), and cross no multiple of `period`.
  template <class Body>
  void for_ranges(int count, const Body& body, int period = INT_MAX) {
    if (!rehearsing()) pool_.for_ranges(count, body, period);
  }

  // Calls `body(item, thread)` for each item. A loop over few values in all is not worth sharing.
  template <class Body>
  void for_each(int count, int64_t values_per_item, const Body& body) {
    const auto run = [&](int begin, int end, int thread) {
      for (int item = begin; item < end; ++item) body(item, thread);
    };
    if (count * values_per_item >= kLeastSharedValues) return for_ranges(count, run);
    once([&] { run(0, count, 0); });
  }

  template <class Body>
  void once(const Body& body) {
    if (!rehearsing()) body();
  }

 private:
  static constexpr size_t kAlignment = 64;
  static constexpr int64_t kLeastSharedValues = 8192;

  bool rehearsing() const { return scratch_ == nullptr; }

  Pool& pool_;
  std::byte* scratch_;
  size_t taken_bytes_ = 0;
};

}  // namespace basalt::cpu
