#include "src/batch/balance.hpp"

#include <algorithm>
#include <span>

namespace dpo {
namespace {

/// Examples that stay together.
struct ExampleGroup {
  std::vector<ExampleInWave> entries;
  Extent size;
  double cost = 0;
};

std::vector<ExampleGroup> groups_of(const std::vector<ExampleInWave>& step, const ModelCost& cost) {
  std::vector<ExampleGroup> groups;
  for (const ExampleInWave& entry : step) {
    ExampleGroup& group = entry.state.group_begin < 0 ? groups.back() : groups.emplace_back();
    group.entries.push_back(entry);
    group.size = group.size + extent_of(*entry.example);
    group.cost += work_of(*entry.example, cost).total();
  }
  return groups;
}

/// First fit, which with the largest groups first fills chunks almost to the brim.
std::vector<WavePlan> cut_into_waves(const std::vector<const ExampleGroup*>& share, const Balancing& balancing) {
  std::vector<ExampleGroup> chunks;
  for (const ExampleGroup* group : share) {
    auto chunk = std::ranges::find_if(
        chunks, [&](const ExampleGroup& open) { return (open.size + group->size).fits(balancing.chunk); });
    if (chunk == chunks.end()) chunk = chunks.emplace(chunk);
    chunk->entries.insert(chunk->entries.end(), group->entries.begin(), group->entries.end());
    chunk->size = chunk->size + group->size;
  }
  std::vector<WavePlan> waves(ceil_div(std::ssize(chunks), balancing.chunks_per_wave));
  for (std::int64_t i = 0; i < std::ssize(chunks); ++i) {
    const std::int64_t wave = balancing.fills_first_wave ? i / balancing.chunks_per_wave : i % std::ssize(waves);
    waves[wave].chunks.push_back(std::move(chunks[i].entries));
  }
  return waves;
}

void add_empty_chunks(std::span<std::vector<WavePlan>> ranks) {
  for (std::size_t wave = 0; wave < ranks.front().size(); ++wave) {
    std::int64_t most = 0;
    for (const auto& waves : ranks) most = std::max(most, waves[wave].chunk_count());
    for (auto& waves : ranks) waves[wave].chunks.resize(waves[wave].chunks.size() + most - waves[wave].chunk_count());
  }
}

/// Gives the group a wave on each rank of the lightest context group, whose members all have the same load so far.
void share_in_pieces(const ExampleGroup& group, const Balancing& balancing, std::vector<double>& loads,
                     std::vector<std::vector<WavePlan>>& waves) {
  const auto first = std::ranges::min_element(loads) - loads.begin();
  for (int member = 0; member < balancing.context_ranks; ++member) {
    loads[first + member] += group.cost / balancing.context_ranks;
    waves[first + member].push_back(
        {{group.entries}, Cutting{balancing.chunk.tokens, balancing.context_ranks, member}});
  }
}

}  // namespace

std::vector<std::vector<WavePlan>> balance(const std::vector<ExampleInWave>& step, const ModelCost& cost,
                                           const Balancing& balancing) {
  std::vector<ExampleGroup> groups = groups_of(step, cost);
  std::ranges::stable_sort(groups, std::greater{}, &ExampleGroup::cost);
  std::vector<double> loads(balancing.ranks);
  std::vector<std::vector<const ExampleGroup*>> shares(balancing.ranks);
  std::vector<std::vector<WavePlan>> waves(balancing.ranks);
  for (const ExampleGroup& group : groups) {
    if (!group.size.fits(balancing.chunk)) share_in_pieces(group, balancing, loads, waves);
  }
  for (const ExampleGroup& group : groups) {
    if (!group.size.fits(balancing.chunk)) continue;
    const auto lightest = std::ranges::min_element(loads);
    *lightest += group.cost;
    shares[lightest - loads.begin()].push_back(&group);
  }
  std::size_t most = 1;
  for (int rank = 0; rank < balancing.ranks; ++rank) {
    for (WavePlan& wave : cut_into_waves(shares[rank], balancing)) waves[rank].push_back(std::move(wave));
    most = std::max(most, waves[rank].size());
  }
  for (auto& of_rank : waves) of_rank.resize(most);
  for (int first = 0; first < balancing.ranks; first += balancing.ranks_in_lockstep) {
    add_empty_chunks(std::span(waves).subspan(first, std::min(balancing.ranks_in_lockstep, balancing.ranks - first)));
  }
  return waves;
}

}  // namespace dpo
