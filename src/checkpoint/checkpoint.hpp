#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "io/hdf5/vectors.hpp"
#include "src/run/checkpoint_folders.hpp"

namespace dpo {

/// What a checkpoint holds for each trained weight.
enum class Quantity : std::uint8_t { weights, first_moments, second_moments, reference };

constexpr bool is_moment(Quantity quantity) {
  return quantity == Quantity::first_moments || quantity == Quantity::second_moments;
}

/// Such as "/exp_avg/model.norm.weight".
std::string data_set_name(Quantity quantity, const std::string& tensor);

/// Throws if one of the `weights` of `tensor` is not finite, or so large that a norm's float32 sum of squares is not.
/// Such a model may still give finite scores, since the norm then passes on zeros.
void require_sound_weights(const std::string& tensor, std::span<const float> weights);

/// How far a run is. Its pairs, dropout masks and learning rate all follow from `step` and the options.
struct Position {
  std::int64_t step = 0;        ///< steps done
  std::int64_t adam_steps = 0;  ///< less the skipped ones
  std::int64_t skipped_in_a_row = 0;
  bool is_evaluated = false;   ///< after `step`
  std::int64_t best_step = 0;  ///< 0 if there is none
  double best_value = 0;
  std::int64_t stale_evaluations = 0;  ///< in a row, that did not beat the best by `early_stopping_threshold`

  /// Whether no step follows, in a run of `last_step` steps that may stop early.
  [[nodiscard]] bool is_last(std::int64_t last_step, const CheckpointOptions& options) const {
    const std::int64_t patience = options.early_stopping_patience;
    return step >= last_step || (patience > 0 && stale_evaluations >= patience);
  }
};

/// A tensor, flattened, is the parts that consecutive shards hold of it. One that was trained in slices, or a stack of
/// experts that ranks shared out, can go round the shards several times, and a shard holds its parts end to end.
struct ShardedTensor {
  std::vector<std::int64_t> shape;
  int first_shard = 0;
  std::vector<std::int64_t> counts;

  [[nodiscard]] int shard_of(std::int64_t part, int shards) const {
    return static_cast<int>((first_shard + part) % shards);
  }
};

/// A folder `checkpoint-N`, as its manifest describes it.
struct Checkpoint {
  std::filesystem::path folder;
  Position position;
  RunIdentity identity;
  int shards = 0;
  bool has_moments_apart = false;  ///< in files of their own, which may have been removed
  std::map<std::string, ShardedTensor> tensors;
  Manifest files;
  std::int64_t format_version = 2;  ///< or 3, if a tensor goes round the shards

  /// Throws InputError if a later release wrote it, and any other exception if the manifest is not whole.
  static Checkpoint open(const std::filesystem::path& folder);
  /// Syncs the files other than the shards and adds them to `files`, then writes the manifest.
  void write_manifest();

  /// In the first format the log is as needed as the weights.
  [[nodiscard]] bool may_lack_log() const { return format_version > 1; }
  [[nodiscard]] std::string file_of(Quantity quantity, int shard) const;
  /// Reads every `workers`-th file, from `worker` on, and throws for one that is not as it was written.
  void verify(int worker, int workers, bool needs_moments) const;
};

/// Reads any run of any tensor, whichever shards it lies in.
class CheckpointReader {
 public:
  explicit CheckpointReader(Checkpoint checkpoint) : checkpoint_(std::move(checkpoint)) {}
  void read(Quantity quantity, const std::string& name, std::int64_t first, std::span<float> out);

 private:
  Checkpoint checkpoint_;
  std::map<std::string, VectorFile> open_;
};

bool has_only_moments(const CheckedFile& file);

}  // namespace dpo
