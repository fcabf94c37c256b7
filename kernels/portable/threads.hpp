#pragma once

#include <cstdint>
#include <functional>

namespace dpo::portable {

/// Cuts [0, count) into a range for each of `threads` and calls work(thread, begin, end) on all at once.
/// Distributions build Kokkos with its Serial back end alone, so the threads are ours.
void split(int threads, std::int64_t count, const std::function<void(int, std::int64_t, std::int64_t)>& work);

/// Threads that are worth waking for so many elementary operations.
constexpr int threads_for(std::int64_t operations, int threads) { return operations < 32768 ? 1 : threads; }

}  // namespace dpo::portable
