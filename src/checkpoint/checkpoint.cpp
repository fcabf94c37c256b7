#include "src/checkpoint/checkpoint.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "src/run/run_files.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMomentsPrefix = "moments-";

Json describe(const Checkpoint& checkpoint) {
  const Position& at = checkpoint.position;
  Json json = {{"format_version", checkpoint.format_version},
               {"step", at.step},
               {"adam_steps", at.adam_steps},
               {"skipped_in_a_row", at.skipped_in_a_row},
               {"evaluated", at.is_evaluated},
               {"best_step", at.best_step},
               {"best_value", at.best_value},
               {"stale_evaluations", at.stale_evaluations},
               {"shards", checkpoint.shards},
               {"moments_apart", checkpoint.has_moments_apart}};
  add_identity(json, checkpoint.identity);
  json["files"] = to_json(checkpoint.files);
  for (const auto& [name, tensor] : checkpoint.tensors) {
    json["tensors"][name] = {{"shape", tensor.shape}, {"first_shard", tensor.first_shard}, {"counts", tensor.counts}};
  }
  return json;
}

}  // namespace

std::string data_set_name(Quantity quantity, const std::string& tensor) {
  constexpr std::array kGroups = {"weights", "exp_avg", "exp_avg_sq", "reference"};
  return fmt::format("/{}/{}", kGroups.at(static_cast<std::size_t>(quantity)), tensor);
}

void require_sound_weights(const std::string& tensor, std::span<const float> weights) {
  const auto is_blown_up = [](float weight) { return !(std::abs(weight) < 1e18F); };
  int found = 0;
  for (const float weight : weights) found |= is_blown_up(weight) ? 1 : 0;  // with no early exit, it is vectorized
  if (found == 0) return;
  throw std::runtime_error(fmt::format(
      "tensor '{}' has a weight of {:.3g}, so it has blown up. Check the starting weights, and lower learning_rate",
      tensor, *std::ranges::find_if(weights, is_blown_up)));
}

Checkpoint Checkpoint::open(const fs::path& folder) {
  const Json json = read_manifest(folder);
  Checkpoint checkpoint{folder,
                        {json.at("step"), json.at("adam_steps"), json.at("skipped_in_a_row"), json.at("evaluated"),
                         json.at("best_step"), json.at("best_value"), json.value("stale_evaluations", 0)},
                        read_identity(json, folder / kManifest),
                        json.at("shards"),
                        json.at("moments_apart")};
  checkpoint.files = manifest_from(json.at("files"));
  checkpoint.format_version = json.at("format_version");
  for (const auto& entry : json.at("tensors").items()) {
    const Json& tensor = entry.value();
    checkpoint.tensors[entry.key()] = {tensor.at("shape"), tensor.at("first_shard"), tensor.at("counts")};
  }
  return checkpoint;
}

void Checkpoint::write_manifest() {
  const auto goes_round = [&](const auto& named) {
    return named.second.first_shard + std::ssize(named.second.counts) > shards;
  };
  if (std::ranges::any_of(tensors, goes_round)) format_version = 3;
  add_files_in(folder, files);
  write_durably(folder / kManifest, manifest_text(describe(*this)));
}

std::string Checkpoint::file_of(Quantity quantity, int shard) const {
  return fmt::format("{}{:05}.h5", has_moments_apart && is_moment(quantity) ? kMomentsPrefix : "shard-", shard);
}

void Checkpoint::verify(int worker, int workers, bool needs_moments) const {
  for (std::size_t index = worker; index < files.size(); index += workers) {
    const CheckedFile& file = files[index];
    if (!needs_moments && has_only_moments(file)) continue;
    if (may_lack_log() && file.name == kMetricsFile && !is_taken(folder / file.name)) continue;
    if (const std::string change = file.change_in(folder); !change.empty()) throw std::runtime_error(change);
  }
}

void CheckpointReader::read(Quantity quantity, const std::string& name, std::int64_t first, std::span<float> out) {
  constexpr std::size_t kMostOpen = 256;
  const ShardedTensor& tensor = checkpoint_.tensors.at(name);
  for (int part = 0; !out.empty(); ++part) {
    const std::int64_t count = std::min(tensor.counts.at(part) - first, std::ssize(out));
    if (count > 0) {
      if (open_.size() == kMostOpen) open_.clear();
      const std::string file = checkpoint_.file_of(quantity, tensor.shard_of(part, checkpoint_.shards));
      const VectorFile& shard = open_.try_emplace(file, checkpoint_.folder / file).first->second;
      std::int64_t before = 0;  // in that shard
      for (int earlier = part - checkpoint_.shards; earlier >= 0; earlier -= checkpoint_.shards)
        before += tensor.counts[earlier];
      shard.read(data_set_name(quantity, name), before + first, out.first(count));
      out = out.subspan(count);
    }
    first = std::max<std::int64_t>(0, first - tensor.counts[part]);
  }
}

bool has_only_moments(const CheckedFile& file) { return file.name.starts_with(kMomentsPrefix); }

}  // namespace dpo
