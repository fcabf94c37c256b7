#include "src/checkpoint/shards.hpp"

#include <algorithm>
#include <array>

namespace dpo {
namespace {

constexpr std::int64_t kFloatBytes = size_of(DType::float32);
constexpr std::int64_t kStagedBytes = 512 << 10;  // still in the cache when they are written and hashed

ByteRange bytes_of(const StoredPiece& piece) { return {piece.offset, piece.offset + piece.bytes()}; }

constexpr std::array kQuantities = {Quantity::weights, Quantity::first_moments, Quantity::second_moments,
                                    Quantity::reference};

StateKind kind_of(Quantity quantity) {
  constexpr std::array kKinds = {StateKind::masters, StateKind::first_moments, StateKind::second_moments,
                                 StateKind::average};
  return kKinds[static_cast<std::size_t>(quantity)];
}

}  // namespace

Shards::Shards(const RankContext& context, OptimizerState& state, const Tensor& stage)
    : world_(context.world),
      state_(state),
      stage_(stage.row<float>(), std::min(stage.bytes(), kStagedBytes) / kFloatBytes) {}

std::map<std::string, ShardedTensor> Shards::tensors() const {
  const int ranks = world_.size();
  std::map<std::string, ShardedTensor> all;
  for (const UnitLayout& unit : state_.layout().units) {
    const std::vector<RankShard> shards = unit.shards(ranks);
    for (const StoredParameter& stored : unit.parameters) {
      for (std::size_t index = 0; index < stored.pieces.size(); ++index) {
        const Piece& piece = stored.parameter.pieces[index];
        ShardedTensor& tensor = all[piece.name];
        tensor.shape = stored.parameter.shape_of(piece);
        for (const auto& [rank, bytes] : shards) {
          const std::int64_t count = bytes_of(stored.pieces[index]).within(bytes).size() / kFloatBytes;
          if (count == 0) continue;
          if (tensor.counts.empty()) tensor = {tensor.shape, rank, {0}};
          while (tensor.shard_of(std::ssize(tensor.counts) - 1, ranks) != rank) tensor.counts.push_back(0);
          tensor.counts.back() += count;
        }
      }
    }
  }
  return all;
}

std::vector<Shards::Run> Shards::runs_in(int unit, ByteRange bytes) const {
  std::vector<Run> runs;
  for (const StoredParameter& stored : state_.layout().units[unit].parameters) {
    for (std::size_t index = 0; index < stored.pieces.size(); ++index) {
      const Piece& piece = stored.parameter.pieces[index];
      const ByteRange whole = bytes_of(stored.pieces[index]), run = whole.within(bytes);
      const std::int64_t in_tensor =
          piece.rows_before * stored.parameter.columns + (run.begin - whole.begin) / kFloatBytes;
      for (const Quantity quantity : kQuantities) {
        if (run.size() == 0 || !state_.has(kind_of(quantity), unit)) continue;
        runs.push_back({quantity, piece.name, unit, in_tensor, run.begin / kFloatBytes, run.size() / kFloatBytes});
      }
    }
  }
  return runs;
}

std::span<float> Shards::stage_for(const Run& run, std::int64_t done) const {
  return stage_.first(std::min<std::size_t>(stage_.size(), run.size - done));
}

std::vector<CheckedFile> Shards::write(const Checkpoint& checkpoint) const {
  const int rank = world_.rank();
  std::map<std::string, std::vector<Run>> by_file = {{checkpoint.file_of(Quantity::weights, rank), {}}};
  for (int unit = 0; unit < std::ssize(state_.layout().units); ++unit) {
    const std::vector<RankShard> shards = state_.layout().units[unit].shards(world_.size());
    for (Run& run : runs_in(unit, std::ranges::find(shards, rank, &RankShard::rank)->bytes))
      by_file[checkpoint.file_of(run.quantity, rank)].push_back(std::move(run));
  }
  std::vector<CheckedFile> files;
  for (const auto& file : by_file) {
    std::vector<VectorHeader> headers;
    std::vector<std::vector<const Run*>> runs;  // by header: a tensor in slices has several, end to end
    std::map<std::string, std::size_t> places;
    for (const Run& run : file.second) {
      const auto [place, is_new] = places.try_emplace(data_set_name(run.quantity, run.name), headers.size());
      if (is_new) headers.push_back({place->first, 0}), runs.emplace_back();
      headers[place->second].size += run.size;
      runs[place->second].push_back(&run);
    }
    const std::filesystem::path path = checkpoint.folder / file.first;
    const std::uint64_t checksum = write_vectors(path, headers, [&](std::size_t index, std::int64_t first) {
      auto next = runs[index].begin();
      while (first >= (*next)->size) first -= (*next++)->size;
      const Run& run = **next;
      const std::span<float> values = stage_for(run, first);
      state_.fetch(kind_of(run.quantity), run.unit, run.in_unit + first, values);
      if (run.quantity == Quantity::weights) require_sound_weights(run.name, values);
      return values;
    });
    files.push_back({file.first, static_cast<std::int64_t>(std::filesystem::file_size(path)), checksum});
  }
  return files;
}

void Shards::read(const Checkpoint& checkpoint, bool with_moments) const {
  CheckpointReader reader(checkpoint);
  for (int unit = 0; unit < std::ssize(state_.layout().units); ++unit) {
    for (const Run& run : runs_in(unit, state_.held(unit))) {
      if (is_moment(run.quantity) && !with_moments) continue;
      for (std::int64_t done = 0; done < run.size; done += std::ssize(stage_)) {
        const std::span<float> values = stage_for(run, done);
        reader.read(run.quantity, run.name, run.in_tensor + done, values);
        state_.store(kind_of(run.quantity), run.unit, run.in_unit + done, values);
      }
    }
  }
}

}  // namespace dpo
