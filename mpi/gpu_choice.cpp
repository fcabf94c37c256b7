#include "mpi/gpu_choice.hpp"

#include <algorithm>
#include <map>
#include <numeric>

namespace dpo {

std::vector<GpuChoice> choose_gpus(const std::vector<std::vector<std::string>>& seen) {
  std::vector<std::size_t> ranks(seen.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::stable_sort(ranks, {}, [&](std::size_t rank) { return seen[rank].size(); });  // least choice first
  std::map<std::string, int> users;
  std::vector<GpuChoice> choices(seen.size());
  for (const std::size_t rank : ranks) {
    const auto gpu = std::ranges::min_element(seen[rank], {}, [&](const std::string& uuid) { return users[uuid]; });
    choices[rank].index = static_cast<int>(gpu - seen[rank].begin());
    ++users[*gpu];
  }
  for (const std::size_t rank : ranks) choices[rank].sharers = users[seen[rank][choices[rank].index]];
  return choices;
}

}  // namespace dpo
