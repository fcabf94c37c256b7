#include "kernels/portable/threads.hpp"

namespace dpo::portable {

void split(int threads, std::int64_t count, const std::function<void(int, std::int64_t, std::int64_t)>& work) {
#pragma omp parallel for num_threads(threads) schedule(static, 1) if (threads > 1)
  for (int thread = 0; thread < threads; ++thread) {
    const std::int64_t begin = count * thread / threads;
    const std::int64_t end = count * (thread + 1) / threads;
    if (begin < end) work(thread, begin, end);
  }
}

}  // namespace dpo::portable
