#pragma once

#include <functional>
#include <optional>

#include "io/log.hpp"
#include "src/export/conversion.hpp"
#include "src/run/stored_run.hpp"

namespace dpo {

/// What an export starts from: a run's result or a checkpoint.
struct TrainedWeights {
  std::filesystem::path folder;  ///< which has the settings and the tokenizer
  RunIdentity identity;
  std::filesystem::path working_dir;     ///< of the run, if that is known
  std::optional<Checkpoint> checkpoint;  ///< unless it is a result

  /// `source` is a checkpoint, a finished run, or an unfinished one, which gives its newest whole checkpoint.
  static TrainedWeights open(const World& world, const std::filesystem::path& source, const Say& say);

  [[nodiscard]] bool is_adapter() const { return uses_lora(identity.options); }
  /// Whether the run started from an adapter, which its result holds too.
  [[nodiscard]] bool is_stacked() const;
  /// Those that the run trained, without any adapter that it started from.
  [[nodiscard]] FloatTensors weights(Backend& host) const;
  /// Where a result that is an adapter finds its base, and what the run needs to go on or to be evaluated.
  [[nodiscard]] Inputs inputs() const;
};

/// What the `export` command is asked for. An empty string leaves the choice to the run.
struct ExportFlags : ExportOptions {
  std::string model_name_or_path;
  std::string model_revision;
  std::string cache_dir;
  std::string export_dtype;
};

/// A model, with an adapter attached whose weights are not opened.
struct Base {
  ModelSpec model;
  WeightSource weights;
};

/// Opens the model that the options name, and attaches the settings in the folder `adapter`, if one is given.
using OpenBase = std::function<Base(const Options&, const std::filesystem::path& adapter)>;

struct AdapterOnBase {
  Base base;
  FloatTensors adapter;
};

/// The trained adapter, and the model that it was trained on or that the `flags` of the export name in its place.
AdapterOnBase open_with_base(const RankContext& context, const TrainedWeights& trained, const ExportFlags& flags,
                             const OpenBase& open_base, const Say& say);

/// The files that the export of a whole `model` takes after. A checkpoint has only what was trained, so they are then
/// those that the run started from, or that the `flags` name in their place.
WeightSource open_origin(const RankContext& context, const TrainedWeights& trained, Architecture model,
                         const ExportFlags& flags, const OpenBase& open_base);

}  // namespace dpo
